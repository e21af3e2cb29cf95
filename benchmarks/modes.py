"""What both the timings and the tools that read them have to know. It needs no GPU."""

# Changes to a GPU's facts: pdl=False is CUQMV_PDL=0, and capability=80 is CUQMV_PRE_HOPPER=1.
MODES = {"chained": {}, "isolated": {"pdl": False}, "pre_hopper": {"capability": 80}}

HEADLINE = (39936, 6656)
FORMATS = ["q4_k", "q5_k", "q6_k", "int4"]
ROUTED_EXPERTS, ROUTED_CHOICES = 32, 4

# How another library may launch a kernel: whether it starts early (PDL), and foreign.cu's Signal.
LAUNCHES = {
    "as usual": (False, 0),
    "as usual, and signal at once": (False, 1),
    "early, with no signal": (True, 0),
    "early, and signal at once": (True, 1),
    "early, and signal after their wait": (True, 2),
}
