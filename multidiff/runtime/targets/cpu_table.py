"""Lists the known CPUs and their feature flags."""

# Each row gives a CPU's names, the CPUs that it extends, and the flags that it adds, as Linux spells them.
# A CPU with no base is a machine type. Compilers emit a flag in parentheses only for intrinsics in the source,
# so a build does not require that flag. It only breaks ties between otherwise equal builds.
TABLE = """
x86 i386 i486 i586 ia32             |                             |
i686                                | x86                         | cmov
pentium2                            | i686                        | mmx
pentium3                            | pentium2                    | sse
pentium4                            | pentium3                    | sse2
prescott                            | pentium4                    | pni

x86_64 x64 amd64 sse2 x86_64_v1 k8  |                             |
nocona sse3                         | x86_64                      | pni
core2 ssse3                         | nocona                      | ssse3
penryn sse41 sse4_1 sse4.1          | core2                       | sse4_1
x86_64_v2 sse4 sse42 sse4_2 sse4.2  | penryn                      | sse4_2 popcnt cx16 lahf_lm
nehalem corei7                      | x86_64_v2                   | (rdtscp)
westmere                            | nehalem                     | (aes) (pclmulqdq)
silvermont goldmont tremont         | westmere                    | movbe
avx                                 | x86_64_v2                   | avx
sandybridge                         | avx westmere                |
ivybridge                           | sandybridge                 | f16c
x86_64_v3 avx2                      | avx                         | avx2 bmi1 bmi2 f16c fma abm movbe
haswell                             | x86_64_v3 ivybridge         |
broadwell                           | haswell                     | (adx)
skylake                             | broadwell                   | (clflushopt)
avxvnni avx_vnni avx2_vnni          | x86_64_v3                   | avx_vnni
alderlake raptorlake meteorlake     | skylake avxvnni             | gfni
arrowlake sierraforest              | alderlake                   | avx_vnni_int8 avx_ifma
arrowlake_s lunarlake               | arrowlake                   | avx_vnni_int16
mic_knl knl                         | broadwell                   | avx512f avx512cd avx512er
x86_64_v4 avx512 avx512f avx512bw   | x86_64_v3                   | avx512f avx512cd avx512bw avx512dq avx512vl
skylake_avx512 skylakex skx avx512_skx | skylake x86_64_v4        |
avx512vbmi avx512_vbmi              | x86_64_v4                   | avx512vbmi
avx512vnni avx512_vnni              | x86_64_v4                   | avx512_vnni
avx512bf16 avx512_bf16              | avx512vnni                  | avx512_bf16
cannonlake                          | skylake_avx512 avx512vbmi   | avx512ifma
cascadelake avx512_clx              | skylake_avx512 avx512vnni   |
cooperlake                          | cascadelake avx512bf16      |
icelake icelake_server icelake_client avx512_icl rocketlake | cascadelake cannonlake | avx512_vbmi2 avx512_bitalg \
                                                                    avx512_vpopcntdq gfni
tigerlake                           | icelake                     | (avx512_vp2intersect)
sapphirerapids avx512_spr emeraldrapids amx | icelake cooperlake avxvnni | avx512_fp16 (amx_tile)
graniterapids                       | sapphirerapids              | (amx_fp16)
k10 amdfam10 barcelona              | nocona                      | sse4a popcnt abm cx16 lahf_lm
bulldozer bdver1                    | k10 avx                     | xop fma4 (aes) (pclmulqdq)
piledriver bdver2                   | bulldozer                   | fma f16c bmi1 tbm
steamroller bdver3                  | piledriver                  | (fsgsbase)
excavator bdver4                    | steamroller x86_64_v3       |
zen znver1                          | k10 skylake                 |
zen2 znver2                         | zen                         | (clwb)
zen3 znver3                         | zen2                        | (vaes)
zen4 znver4                         | zen3 icelake cooperlake     |
zen5 znver5                         | zen4 avxvnni                | (avx512_vp2intersect)
zen6 znver6                         | zen5                        | avx512_fp16 avx_vnni_int8 avx_ifma

aarch64 arm64 neon asimd armv8a armv8_a armv8.0_1 arm64_v8a |     |
cortex_a72 cortex_a53 cortex_a57    | aarch64                     | (crc32)
armv8.1a armv8.1_a                  | cortex_a72                  | atomics asimdrdm
armv8.2a armv8.2_a                  | armv8.1a                    | (dcpop)
armv8.3a armv8.3_a                  | armv8.2a                    | lrcpc jscvt fcma
armv8.4a armv8.4_a                  | armv8.3a                    | asimddp ilrcpc
armv8.5a armv8.5_a                  | armv8.4a                    | frint
armv8.6a armv8.6_a                  | armv8.5a                    | i8mm bf16
sve                                 | armv8.2a                    | asimdhp sve
sve2                                | sve                         | sve2
armv9.0a armv9a armv9_a             | armv8.5a sve2               |
armv9.2a armv9.2_a                  | armv9.0a armv8.6a           |
dotprod armv8.2_1                   | armv8.2a                    | asimddp
armv8.2_2                           | dotprod                     | asimdhp
armv8.2_3                           | armv8.2_2 sve               |
armv8.6_1                           | armv8.2_3                   | i8mm
armv8.6_2                           | armv8.6_1 sve2              |
armv9.2_1                           | armv8.6_1                   | sme
armv9.2_2                           | armv9.2_1 sve2              |
thunderx2                           | armv8.1a                    | (aes)
a64fx                               | sve                         | fcma
neoverse_n1 graviton2 cortex_a76    | armv8.2_2                   | lrcpc
neoverse_v1 graviton3               | neoverse_n1 armv8.4a sve    | i8mm bf16
neoverse_n2                         | neoverse_v1 armv9.0a        |
neoverse_v2 graviton4               | neoverse_v1 armv9.0a        |
neoverse_v3ae neoverse_v3           | neoverse_v2 armv9.2a        | (wfxt)
olympus                             | neoverse_v3ae               | (faminmax)
ampere1                             | neoverse_n1 armv8.6a        |
ampere1a                            | ampere1                     | (sm4)
m1 apple_m1                         | neoverse_n1 armv8.5a        |
m2 apple_m2                         | m1 armv8.6a                 |
m3 apple_m3                         | m2                          | (afp)
m4 apple_m4                         | m3                          | sme

ppc64 powerpc64                     |                             |
power7                              | ppc64                       | power7
power8                              | power7                      | power8
power9                              | power8                      | power9
power10                             | power9                      | power10
ppc64le ppc64el powerpc64le         |                             |
power8le                            | ppc64le                     | power8
power9le                            | power8le                    | power9
power10le                           | power9le                    | power10
s390x systemz                       |                             |
z13                                 | s390x                       | vx
z14                                 | z13                         | vxe
z15                                 | z14                         | vxe2
z16                                 | z15                         | vxp2
riscv64                             |                             |
u74mc                               | riscv64                     |
x60                                 | riscv64                     | v zba zbb
arm armv7 armv7l armhf armeabi_v7a  |                             |
ppc powerpc                         |                             |
ppcle                               |                             |
sparc                               |                             |
sparc64                             |                             |
loongarch64                         |                             |
"""
