"""The stand-in for torch answers as the real one, which here has no CUDA and no GPU."""

import json
import sys

import pytest
import torch
from packaging.version import Version

from recipe_gen.discovery.simulator import Scenario, start_simulator
from recipe_gen.discovery.workspace import Limits
from recipe_gen.model.toolkits import TorchBuild
from support import run

RELEASE = "{}.{}".format(*Version(torch.__version__).release)
QUESTIONS = [
    *(
        f"torch.__version__ {sign} {other}"
        for sign in ("<", "<=", "==", "!=", ">=", ">")
        for other in ("'2.6.0'", "'10.0'", "(2, 6)", "'1.13.1'", "'parrots'")
    ),
    "torch.__version__.split('.')[:2]",
    "Version(torch.__version__).release[:2]",
    "importlib.metadata.version('torch').split('.')[:2]",
    "torch.version.cuda, torch.version.hip, torch.version.debug",
    "torch.cuda.is_available(), torch.cuda.device_count(), torch.cuda.get_arch_list()",
    "torch.cuda._is_compiled(), torch.backends.cuda.is_built(), torch._C._has_cuda",
    "torch.cuda.get_device_capability()",
    "torch.cuda.get_device_properties(0)",
    "torch.cuda.current_device()",
    "torch.accelerator.is_available(), torch.xpu.is_available(), torch.mps.is_available()",
    "torch.backends.cudnn.is_available(), torch.backends.cudnn.version()",
    "torch.backends.mps.is_available(), torch.backends.mps.is_built()",
    "torch.backends.openmp.is_available(), torch.has_openmp, torch._C.has_openmp",
    "'backend: OpenMP' in torch.__config__.parallel_info()",
    "'OpenMP not found' in torch.__config__.parallel_info()",
    "'backend: OpenMP' in torch._C._parallel_info()",
    "'USE_OPENMP=ON' in torch.__config__.show(), 'USE_ROCM=OFF' in torch._C._show_config()",
    "torch.distributed.is_available(), torch.distributed.is_nccl_available()",
    "torch.compiled_with_cxx11_abi(), torch._C._GLIBCXX_USE_CXX11_ABI",
    "hasattr(torch, 'npu'), hasattr(torch, 'musa')",
    "extension.ROCM_HOME, extension.IS_HIP_EXTENSION, extension.IS_WINDOWS, extension.IS_LINUX",
    "extension.CUDA_HOME, extension.COMMON_NVCC_FLAGS, extension.LIB_EXT",
]
ASKING = """\
import importlib.metadata, json, torch
from packaging.version import Version
from torch.utils import cpp_extension as extension
answers = dict()
for question in {questions}:
    try:
        answers[question] = repr(eval(question))
    except Exception:
        answers[question] = "raises"
json.dump(answers, open({path!r}, "w"))
"""


@pytest.fixture
def ask(tmp_path):
    """The stand-in's answers in a scenario, or else those of the real torch."""

    def call(questions, scenario=None):
        root, path = tmp_path / "project", tmp_path / "answers.json"
        root.mkdir(exist_ok=True)
        (root / "setup.py").write_text(ASKING.format(questions=questions, path=str(path)))
        if scenario:
            with start_simulator(root, tmp_path, Limits()) as simulator:
                simulator.torch = TorchBuild(RELEASE, ["12.9"], "3.13")
                assert simulator.run(scenario).questions == []
        else:
            run(sys.executable, root / "setup.py")
        return json.loads(path.read_text())

    return call


@pytest.mark.skipif(bool(torch.version.cuda), reason="needs a CPU build of torch")
def test_it_answers_as_the_real_one(ask):
    assert ask(QUESTIONS, Scenario(has_gpu=False, has_cuda=False)) == ask(QUESTIONS)


def test_every_way_to_ask_finds_the_simulated_gpu(ask):
    questions = [
        "torch.cuda.is_available() and torch.accelerator.is_available()",
        "torch.cuda.device_count() == 1 and torch.cuda.is_bf16_supported()",
        "torch.backends.cuda.is_built() and torch.cuda._is_compiled()",
        "torch.version.cuda == '12.9' and extension.CUDA_HOME is not None",
        "torch.cuda.get_device_capability() == (9, 0)",
        "torch.cuda.get_device_properties(0).major == 9",
        "'sm_90' in torch.cuda.get_arch_list()",
    ]
    assert ask(questions, Scenario()) == dict.fromkeys(questions, "True")
