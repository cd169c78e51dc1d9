"""The part of an optimizer that makes and loads state dicts, and is copied or pickled."""

from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator
from typing import Any

from torch import Tensor

from halfstep import _dcp, _groups, _native, _state, _state_dict
from halfstep._linked import Linked
from halfstep._run_state import load_run, save_run
from halfstep._values import fields, integer, optional
from halfstep.errors import ArgumentError, ArgumentTypeError
from halfstep.parallel import together


class Saving(Linked):
    def state_dict(self) -> dict[str, Any]:
        """As in torch, with masters and the loss scale. Its tensors view the live state.

        It never communicates. Under ZeRO it is this rank's shard, which loads on this rank alone.
        """
        self._sync()
        if _dcp.is_calling():
            if refusal := _dcp.refusal(bool(self._mark()), self._link.params_with_codes()):
                raise ArgumentError(refusal)
            # DCP loads only the keys that it finds here, and makes none if a gradient is left over.
            self._prime()
        return self._with_hooks(self._own_dict)

    def consolidated_state_dict(self, rank: int | None = None) -> dict[str, Any]:
        """Collective. The state dict that this optimizer would have without ZeRO.

        What was sharded is copied to the host. Given a `rank` of the parallel group, only that one
        keeps the state, and the others' dicts have none.
        """
        world = self._world()
        self._follow_groups()
        with together(world):
            self._sync()
            if optional(integer, "rank", rank) not in (None, *range(world.size)):
                raise ArgumentError(f"There is no rank {rank} among {world.size}.")
        return self._with_hooks(lambda: self._whole_dict(rank))

    def _follow_groups(self) -> None:
        """Collective if `param_groups` has other parameters than ZeRO has dealt to the ranks."""
        link = self._link
        if self._zero is None or (link.placed and link.engine.same_params(self.param_groups)):
            return
        with together(self._world()):
            self._sync()
        self._place()

    def _prime(self) -> None:
        """Makes the state of trainable parameters that have none, with no step."""
        if not any(self.state.values()) or self._without_state():
            self._make_state()

    def _without_state(self) -> list[Tensor]:
        """The parameters that a step would give their first state."""
        params = _groups.listed(self.param_groups)
        return [p for p in params if p.requires_grad and p.numel() and not self.state.get(p)]

    def _make_state(self) -> list[int]:
        """Makes the engine's state for trainable parameters with none, and returns those."""
        self._link.rebuild(self.param_groups, self._held)
        engine = self._link.engine
        params = enumerate(engine.params())
        fresh = [index for index, p in params if p.requires_grad and not self._held.get(p)]
        engine.make_state(fresh)
        self._link.expose(fresh, self._held)
        _dcp.reserve_run_key(self.param_groups)
        return fresh

    def _own_dict(self) -> dict[str, Any]:
        self._sync()
        return _state_dict.pack(self._link, self.param_groups, self._entries(), self._mark())

    def _whole_dict(self, rank: int | None) -> dict[str, Any]:
        keeps = rank in (None, self._world().rank)
        entries = (entry if keeps else {} for entry in self._whole_entries())
        self._sync()
        return _state_dict.pack(self._link, self.param_groups, entries, None)

    def _entries(self) -> Iterable[dict[str, Any]]:
        return (dict(self.state.get(param) or {}) for param in self._link.engine.params())

    def _whole_entries(self) -> Iterator[dict[str, Any]]:
        engine = self._link.engine
        for index, entry in enumerate(self._entries()):
            if engine.shard(index) is not None:
                parts = engine.whole_state(index)
                entry = parts and entry | {
                    k: v.to("cpu", copy=k == "step") for k, v in parts.items()
                }
            yield entry

    def _with_hooks(self, pack: Callable[[], dict[str, Any]]) -> dict[str, Any]:
        for pre_hook in self._optimizer_state_dict_pre_hooks.values():
            pre_hook(self)
        self.wait()
        saved = pack()
        for post_hook in self._optimizer_state_dict_post_hooks.values():
            saved = post_hook(self, saved) or saved
        return saved

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        """Loads all or nothing, from halfstep or from torch. Nothing is cast to 16 bits."""
        fields("The state dict", state_dict)
        state_dict = dict(state_dict)
        for pre_hook in self._optimizer_load_state_dict_pre_hooks.values():
            state_dict = pre_hook(self, state_dict) or state_dict
        _dcp.check_broadcast()
        self._check_dcp_could_load(state_dict)
        self._follow_groups()
        run = self._take(state_dict)
        if run is not None:
            self._link.engine.set_run_state(run)
        self._sync()
        for post_hook in self._optimizer_load_state_dict_post_hooks.values():
            post_hook(self)

    def _check_dcp_could_load(self, saved: dict[str, Any]) -> None:
        """From a flattened state dict, DCP passes on only the state that the optimizer has too."""
        if _dcp.is_setting_flattened_state() and any(self._held.values()) and self._without_state():
            raise ArgumentError(_dcp.PARTIAL_STATE)
        if saved.get("state") or any(self._held.values()) or not _dcp.is_setting_state():
            return
        if any(param.grad is not None for param in _groups.listed(self.param_groups)):
            raise ArgumentError(
                "torch.distributed.checkpoint leaves out the optimizer's state while a parameter "
                "has a gradient. Call zero_grad() before loading."
            )

    def _take(self, saved: dict[str, Any]) -> _native.RunState | None:
        groups, state, run = _state_dict.unpack(
            saved, self._link, self.param_groups, self.defaults, self._mark()
        )
        state = {param: _dcp.as_local(param, entry) for param, entry in state.items()}
        state = self._with_fitted_masters(state)
        self._link.regroup(groups, state)
        # The load takes effect here, whole. Should the copying be interrupted, the next call
        # does it. New memory costs nothing until written, so the old state is gone by then.
        self.param_groups, self.state = groups, defaultdict(dict, state)
        return run

    def _with_fitted_masters(self, state: dict[Tensor, Any]) -> dict[Tensor, Any]:
        return {
            param: _state.with_fitted_master(name, param, state[param], self._RULE)
            for group in self._link.names.of(self.param_groups)
            for name, param in group
            if param in state
        }

    def __getstate__(self) -> dict[str, Any]:
        if self._mark():
            raise ArgumentTypeError(
                "An optimizer under ZeRO is tied to its ranks, and cannot be copied or pickled. "
                "Use state_dict() or consolidated_state_dict()."
            )
        run = save_run(self._sync().run_state())
        own = {key: vars(self)[key] for key in ("_options", "_scale", "_choice", "_parallel")}
        own["_zero"] = None
        own["_frozen_subclasses"] = self._link.frozen_subclasses
        return {**super().__getstate__(), **own, "_names": self._link.names, "_run": run}

    def __setstate__(self, state: dict[str, Any]) -> None:
        state = dict(state)
        run, names = state.pop("_run", None), state.pop("_names", None)
        frozen = state.pop("_frozen_subclasses", None)
        super().__setstate__(state)
        if run is not None:
            self._start_engine(names)
            self._link.frozen_subclasses = frozen or self._link.frozen_subclasses
            self._link.engine.set_run_state(load_run(run))
