#!/usr/bin/env bash
# Rebuilds sample/ and fixtures/ from src/. Needs clang 14, 16, 19 and 22, lld-22, llvm-22, g++ and nvcc 13.4 or later,
# and in $NVCC_12 an nvcc that still builds for Pascal.
# No library is linked in, so the results hold no code but ours.
set -euo pipefail
cd "$(dirname "$0")/src"
sample=../sample fixtures=../fixtures
rm -rf $sample $fixtures
mkdir -p $sample/{amdgpu,bitcode,nvidia,cpu} $fixtures/{debug,bitcode,containers,windows,other}

reproducible=(-ffile-prefix-map="$PWD"=. -fno-ident)
hip=(clang++-22 -x hip -nogpuinc -nogpulib -O2 -fPIC -w -cuid=sample "${reproducible[@]}")
device=(--offload-device-only --no-gpu-bundle-output -c kernels.cu)
cpu=(-O3 -fPIC -w "${reproducible[@]}" kernels.cpp)

for gpu in gfx906 gfx90a gfx942 gfx1030 gfx1100 gfx1201; do
  "${hip[@]}" --offload-arch=$gpu "${device[@]}" -o $sample/amdgpu/kernels-$gpu.hsaco
  "${hip[@]}" --offload-arch=$gpu -fgpu-rdc -emit-llvm "${device[@]}" -o $sample/bitcode/kernels-$gpu.bc
done
for capability in 80 86 90 120; do
  nvcc -cubin -arch=sm_$capability kernels.cu -o $sample/nvidia/kernels-sm_$capability.cubin
done
for capability in 80 90; do
  nvcc -ptx -arch=compute_$capability kernels.cu -o $sample/nvidia/kernels-compute_$capability.ptx
done
for level in x86-64-v2 x86-64-v3 x86-64-v4; do
  mkdir $sample/cpu/$level
  clang++-22 "${cpu[@]}" -march=$level -shared -nostdlib -fuse-ld=lld -o $sample/cpu/$level/libkernels.so
done

for version in 4 5; do
  "${hip[@]}" --offload-arch=gfx90a -gdwarf-$version "${device[@]}" -o $fixtures/debug/clang-dwarf$version.hsaco
  g++ "${cpu[@]}" -O2 -gdwarf-$version -shared -nostdlib -o $fixtures/debug/gcc-dwarf$version.so
done
clang++-22 "${cpu[@]}" -O1 -g -ffunction-sections -c -o $fixtures/debug/relocatable.o

for version in 14 16 19 22; do
  clang++-$version "${cpu[@]}" -Os -g -fno-unroll-loops -emit-llvm -c -o $fixtures/bitcode/clang$version-debug.bc
done
clang++-22 "${cpu[@]}" -O0 -target arm64-apple-macos -emit-llvm -c -o $fixtures/bitcode/wrapped.bc
clang++-22 "${cpu[@]}" -O0 -flto=thin -c -o $fixtures/bitcode/thin-lto.bc
clang++-22 "${cpu[@]}" -O0 -fembed-bitcode=all -c -o $fixtures/bitcode/embedded.o
llvm-cat-22 -b $fixtures/bitcode/thin-lto.bc $sample/bitcode/kernels-gfx906.bc -o $fixtures/bitcode/two-modules.bc

two_gpus=(--offload-arch=gfx90a:xnack- --offload-arch=gfx1100 -c small.cu)
"${hip[@]}" "${two_gpus[@]}" -o $fixtures/containers/bundle.o
"${hip[@]}" "${two_gpus[@]}" --offload-compress -o $fixtures/containers/compressed-bundle.o
"${hip[@]}" "${two_gpus[@]}" -fgpu-rdc --no-offload-new-driver -o $fixtures/containers/bundle-sections.o
"${hip[@]}" "${two_gpus[@]}" -fgpu-rdc --offload-new-driver -o $fixtures/containers/offload-binary.o
windows=(-target x86_64-pc-windows-msvc -mno-incremental-linker-compatible "${two_gpus[@]}")
"${hip[@]/-fPIC/-w}" "${windows[@]}" -o $fixtures/windows/bundle.obj
"${hip[@]/-fPIC/-w}" "${windows[@]}" -fgpu-rdc --no-offload-new-driver -o $fixtures/windows/bundle-sections.obj
"${hip[@]/-fPIC/-w}" "${windows[@]}" -fgpu-rdc --offload-new-driver -o $fixtures/windows/offload-binary.obj
codes=(-gencode arch=compute_80,code=[sm_80,compute_80] -gencode arch=compute_100,code=sm_100
       -gencode arch=compute_90a,code=sm_90a)
for mode in none speed size; do
  nvcc -fatbin "${codes[@]}" --compress-mode=$mode -Xfatbin -compress-all small.cu -o $fixtures/containers/$mode.fatbin
done

# --concat came with CUDA 13.4.
images=()
for code in 80:cubin 80:ptx 86:cubin 90a:cubin 90:ptx 100:cubin 120:cubin; do
  nvcc -${code#*:} -arch=sm_${code%:*} small.cu -o $fixtures/other/part-$code
  images+=(--image3=kind=$([ ${code#*:} = ptx ] && echo ptx || echo elf),sm=${code%:*},file=$fixtures/other/part-$code)
done
fatbinary -64 --concat --ident=small.cu --cmdline=-O2 "${images[@]}" --create=$fixtures/other/concatenated.fatbin
rm $fixtures/other/part-*

for capability in 100 100a 100f; do
  nvcc -cubin -arch=sm_$capability small.cu -o $fixtures/other/small-sm_$capability.cubin
done
"$NVCC_12" -cubin -arch=sm_60 -O3 -Wno-deprecated-gpu-targets kernels.cu -o $fixtures/other/kernels-sm_60.cubin
"${hip[@]}" --offload-arch=gfx803 "${device[@]}" -o $fixtures/other/gfx803.hsaco
clang++-22 "${cpu[@]}" -target aarch64-linux-gnu -c -o $fixtures/other/aarch64.o
clang++-22 "${cpu[@]}" -target x86_64-apple-macos -c -o $fixtures/other/mach-o.o
clang++-22 "${cpu[@]}" -target x86_64-w64-mingw32 -c -o $fixtures/other/coff.obj
lld-link-22 /dll /noentry /nodefaultlib /timestamp:0 /noimplib /export:blur_float /force:unresolved \
  $fixtures/other/coff.obj /out:$fixtures/other/pe.dll
rm $fixtures/other/coff.obj
clang++-22 "${cpu[@]}" -O1 -target nvptx64-nvidia-cuda -march=sm_80 -S -o $fixtures/other/clang.ptx
find $sample $fixtures -type f -exec chmod 644 {} +
