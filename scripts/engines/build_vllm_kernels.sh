#!/usr/bin/env bash
# usage: build_vllm_kernels.sh PYTHON SOURCE_FOLDER
# Makes SOURCE_FOLDER/_C_AVX2.abi3.so. It leaves out oneDNN, which vLLM's own build fetches with git and for
# which vLLM falls back to torch, and has attention for head sizes 64 and 128 only.
set -euo pipefail
python=$1 && cd "$2"
torch=$("$python" -c 'import sysconfig; print(sysconfig.get_path("purelib"))')/torch
headers=$("$python" -c 'import sysconfig; print(sysconfig.get_path("include"))')

"$python" - <<'PYTHON'
import re
from pathlib import Path

bindings = Path("csrc/cpu/torch_bindings.cpp")
text = bindings.read_text()
start = text.rindex("\n#if ", 0, text.index('ops.def("release_dnnl_matmul_handler'))
end = re.compile(r"[^\\]\n").search(text, start + 1).end()
bindings.write_text(f"{text[:start]}\n#if 0\n{text[end:]}")

generator = Path("csrc/cpu/generate_cpu_attn_dispatch.py")
text = re.sub(r"(?m)^HEAD_DIMS_32 = .*", "HEAD_DIMS_32 = [64, 128]", generator.read_text())
generator.write_text(re.sub(r"(?m)^HEAD_DIMS_16 = .*", "HEAD_DIMS_16 = []", text))
PYTHON
(cd csrc/cpu && "$python" generate_cpu_attn_dispatch.py >/dev/null)

echo '#include <torch/all.h>' >pch.h
cat >Makefile.avx2 <<MAKEFILE
FLAGS = -std=c++20 -w -fno-ipa-cp -fPIC -fopenmp -mf16c -mavx2 -DNDEBUG -DVLLM_CPU_EXTENSION -DVLLM_NUMA_DISABLED \\
  -DPy_LIMITED_API=3 -DTORCH_EXTENSION_NAME=_C_AVX2 ${EXTRA_FLAGS:-} \\
  -Icsrc -I$torch/include -I$torch/include/torch/csrc/api/include -I$headers
HOT = \$(patsubst %,csrc/cpu/%.o,cpu_attn activation layernorm pos_encoding)
COLD = \$(patsubst %,csrc/cpu/%.o,torch_bindings utils cpu_isa spec_decode_utils sampling_kernels fp8_quant \\
  mla_decode mamba_cpu cpu_fused_moe dynamic_4bit_int_moe_cpu sgl-kernels/fla ${EXTRA_SOURCES:-})
_C_AVX2.abi3.so: \$(HOT) \$(COLD) ; g++ -shared -s -o \$@ \$^ -L$torch/lib -ltorch -ltorch_cpu -lc10 -fopenmp
pch.h.gch: ; g++ \$(FLAGS) -O1 -x c++-header pch.h -o \$@
\$(HOT): LEVEL = -O3
\$(COLD): LEVEL = -O1
%.o: %.cpp pch.h.gch ; g++ \$(FLAGS) \$(LEVEL) -include pch.h -c \$< -o \$@
MAKEFILE
# Each compiler takes over a gigabyte.
make --silent --jobs=2 --file=Makefile.avx2
