"""The optimizer's options, what the manual refuses, and a few cases that hold every pair."""

import itertools
import random
from functools import partial

from halfstep import SpikeGuard, Zero
from helpers import BF16, FP16, FP32, FP64, INF

GUARD = SpikeGuard(armed_after=2)

# The first value of each is the usual one. Text stands for what only a running case can make.
OPTIONS = {
    "rule": (
        "adamw",
        "adam",
        "adam_amsgrad",
        "sgd",
        "sgd_dampened",
        "lion",
        "wrapped adamw",
        "wrapped sgd_nesterov",
    ),
    "dtypes": ((BF16,), (FP16,), (FP32,), (FP64,), (BF16, FP32, FP16)),
    "resume": ("state_dict", "save"),
    "max_grad_norm": ("under the norm", None),
    "norm_type": (2.0, 1.0, 3.5, INF),
    "clip_per_group": (False, True),
    "loss_scale": ("auto", "dynamic", None, 8.0, "own"),
    "max_skipped_steps": (100, None, 2),
    "accumulate_in_fp32": (False, True),
    "moments": ("fp32", "bf16", "8bit"),
    "master_weights": (True, False),
    "cautious_decay": (False, True),
    "ema": (None, 0.5),
    "seed": (0, 2**62 + 1),
    "offload": (False, True),
    "parallel": (None, False, "world"),
    "zero": (0, 1, 2, Zero(2, overlap_gather=True)),
    "model": ("given", None),
    "skip_spikes": (False, True, GUARD),
    "log_path": (None, "given"),
    "log_tensors_every": (100, 0, 1),
    "check_replicas_every": (None, 2),
}
PARALLEL = {"parallel", "zero", "check_replicas_every"}
ON_TWO_RANKS = OPTIONS | {
    "rule": ("adamw", "adam_amsgrad", "sgd_dampened", "lion", "wrapped adamw"),
    "parallel": ("data", None, False, "world", "ddp"),
    "zero": (
        0,
        1,
        Zero(2, bucket_bytes=1024),
        Zero(2, group_size=1),
        Zero(1, overlap_gather=True),
        Zero(2, reduce_scatter=True),
    ),
}


def refusals(case, ranks):
    """A pattern for the message of each reason that the manual gives to refuse the case."""
    wrapped, low_precision_moments = case["rule"].startswith("wrapped"), case["moments"] != "fp32"
    low_precision = low_precision_moments or not case["master_weights"]
    parallel, zero = case["parallel"], case["zero"]
    sees_ddp = parallel == "ddp" and case["model"] is not None
    in_doubt = ranks > 1 and parallel in (None, "ddp") and not sees_ddp and not zero
    reasons = {
        "wrapped.*low-precision": wrapped and low_precision,
        "cautious": case["cautious_decay"] and case["rule"] not in ("adamw", "lion"),
        "offload": wrapped and case["offload"],
        "amsgrad": "amsgrad" in case["rule"] and low_precision,
        "float16": FP16 in case["dtypes"] and not case["master_weights"],
        "float64": FP64 in case["dtypes"] and low_precision_moments,
        "zero needs the other ranks": zero and parallel is False,
        "check_replicas_every needs": case["check_replicas_every"] and parallel is False,
        "overlap_gather needs": getattr(zero, "overlap_gather", False) and case["model"] is None,
        "takes the place of DDP": zero and sees_ddp,
        "accumulate_in_fp32": case["accumulate_in_fp32"] and in_doubt,
    }
    return [pattern for pattern, applies in reasons.items() if applies]


def is_sound(case, ranks):
    """ZeRO beside DDP is a mistake also where the optimizer has no model to show it that."""
    return not refusals(case, ranks) and not (case["zero"] and case["parallel"] == "ddp")


def pairs_in(case):
    return set(itertools.combinations(case.items(), 2))


def all_pairs(options, ranks):
    """On several ranks, those with a parallel option. The options with most values come first."""
    names = itertools.combinations(options, 2)
    names = [two for two in names if ranks == 1 or PARALLEL & set(two)]
    names.sort(key=lambda two: -len(options[two[0]]) * len(options[two[1]]))
    return [((a, x), (b, y)) for a, b in names for x in options[a] for y in options[b]]


def cases(options, ranks):
    """A pair that is refused gets a case of its own. The others share cases, to save time."""
    usual = {name: values[0] for name, values in options.items()}
    pairs = all_pairs(options, ranks)
    draw, wanted, found = random.Random(0), set(pairs), []

    def gain(name, settled, case):
        """How many new pairs the option makes with those that are settled."""
        made = (((name, case[name]), (other, case[other])) for other in settled)
        return sum(pair in wanted or pair[::-1] in wanted for pair in made)

    for pair in pairs:
        case, settled = usual | dict(pair), list(dict(pair))
        if refusals(case, ranks):
            found.append(case)
        elif pair in wanted:
            for name in draw.sample(list(options), len(options)):
                if name not in settled:
                    choices = (case | {name: value} for value in options[name])
                    allowed = [choice for choice in choices if is_sound(choice, ranks)]
                    case = max(allowed, key=partial(gain, name, settled))
                    settled.append(name)
            wanted -= pairs_in(case)
            found.append(case)
    return found
