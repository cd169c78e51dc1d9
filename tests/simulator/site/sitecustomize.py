"""Python runs this at start-up under scripts/simulate_gpu.sh. It waits for torch to be imported."""

import importlib.util
import sys


class AfterTorch:
    def find_spec(self, name, path=None, target=None):
        if name != "torch":
            return None
        sys.meta_path.remove(self)
        spec = importlib.util.find_spec(name)
        sys.meta_path.insert(0, self)
        execute = spec.loader.exec_module

        def execute_and_simulate(module):
            execute(module)
            sys.meta_path.remove(self)
            importlib.import_module("simulated_gpu.operators").move_to_host()

        spec.loader.exec_module = execute_and_simulate
        return spec


sys.meta_path.insert(0, AfterTorch())
