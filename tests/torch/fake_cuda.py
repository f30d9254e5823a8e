"""The parts of torch.cuda that concern generators, with its lazy start and that start's traps."""

import struct

import torch


class Generator:
    """A Philox state is a seed and an offset."""

    def __init__(self):
        self.manual_seed(67280421310721)

    def manual_seed(self, seed):
        self.seed, self.offset = seed, 0

    def get_state(self):
        return torch.tensor(list(struct.pack("<QQ", self.seed, self.offset)), dtype=torch.uint8)

    def set_state(self, state):
        assert state.dtype == torch.uint8 and state.device.type == "cpu"
        self.seed, self.offset = struct.unpack("<QQ", bytes(state.tolist()))


class FakeCuda:
    def __init__(self, devices=4):
        self._devices = devices
        self._started = self.forked = self.capturing = False
        self._queued_states, self._queued_seed = [], None
        self._current = 0
        self.default_generators = ()
        #: The devices that were given a context.
        self.awake = set()
        #: The devices that the host has waited for, in order.
        self.waits = []

    def install(self, monkeypatch):
        for name in (
            "device_count",
            "is_initialized",
            "init",
            "manual_seed_all",
            "current_device",
            "set_rng_state",
            "get_rng_state",
            "is_current_stream_capturing",
            "get_device_properties",
            "synchronize",
        ):
            monkeypatch.setattr(torch.cuda, name, getattr(self, name))
        monkeypatch.setattr(torch._C, "_cuda_hasPrimaryContext", self.awake.__contains__, raising=False)
        self._publish = lambda: monkeypatch.setattr(torch.cuda, "default_generators", self.default_generators)
        self._publish()
        return self

    def device_count(self):
        return self._devices

    def is_initialized(self):
        return self._started and not self.forked

    def is_current_stream_capturing(self):
        return self.capturing

    def init(self):
        if self.is_initialized():
            return
        if self._started:
            raise RuntimeError("Cannot re-initialize CUDA in forked subprocess")
        self._started = True
        self.default_generators = tuple(Generator() for _ in range(self._devices))
        self._publish()
        for state in self._queued_states:
            self.set_rng_state(state)
        if self._queued_seed is not None:  # after the states, whichever was asked for first
            self.manual_seed_all(self._queued_seed)

    def manual_seed_all(self, seed):
        self._queued_seed = seed
        for generator in self.default_generators if self.is_initialized() else ():
            generator.manual_seed(seed)

    def set_rng_state(self, state):
        if self.is_initialized():
            self.default_generators[self._current].set_state(state)
        else:
            self._queued_states.append(state)

    def get_rng_state(self, device=None):
        self.init()
        device = self._current if device is None else device
        self.awake.add(device)
        return self.default_generators[device].get_state()

    def current_device(self):
        self.init()
        return self._current

    def get_device_properties(self, device):
        self.init()
        return type("Properties", (), {"name": "Fake", "multi_processor_count": 7})

    def synchronize(self, device):
        self.awake.add(device)
        self.waits.append(device)

    def set_device(self, device):
        self.init()
        self._current = device

    def draw(self, device=None):
        """What a random kernel would be given."""
        self.get_rng_state(device)
        generator = self.default_generators[self._current if device is None else device]
        generator.offset += 4
        return generator.seed, generator.offset
