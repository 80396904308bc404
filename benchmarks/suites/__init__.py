"""The suites, in running order."""

from benchmarks.suites.backward import Backward, CpuBackward
from benchmarks.suites.cliffs import Cliffs
from benchmarks.suites.decode import Decode
from benchmarks.suites.experts import Experts
from benchmarks.suites.fp4 import CpuFp4, Fp4
from benchmarks.suites.gates import Gates
from benchmarks.suites.large import Cpu, Table
from benchmarks.suites.linear import Linear
from benchmarks.suites.mlp import Mlp
from benchmarks.suites.models import Models
from benchmarks.suites.moe import CpuMoe, Moe
from benchmarks.suites.whole import Whole

_GPU = (
    Table(),
    Mlp(),
    Models(),
    Decode(),
    Experts(),
    Fp4(),
    Gates(),
    Linear(),
    Moe(),
    Cliffs(),
    Backward(),
    Whole(),
)
_CPU = (Cpu(), CpuFp4(), CpuMoe(), CpuBackward())
SUITES = {suite.name: suite for suite in (*_GPU, *_CPU)}
