# shellcheck shell=bash
# Sourced by .ci/mlx and .ci/arm. The build script of mlx-sys works on macOS only, so they override
# it. This leaves mlx-c's sources in $mlx_c and their bindings in $mlx/bindings.rs.

mlx=${EMELEX_RIG_CACHE:-$HOME/.cache/emelex-rigs}/mlx
mlx_sys=$(cargo metadata --locked --format-version 1 --features mlx |
    grep -o '"manifest_path":"[^"]*/mlx-sys-[^"]*"' | cut -d'"' -f4 | xargs dirname)
mlx_c=$mlx_sys/src/mlx-c
mlx=$mlx/$(basename "$mlx_sys")

source .ci/debian.sh
if [[ ! -f $mlx/bindings.rs ]]; then
    need bindgen libclang-14-dev
    mkdir -p "$mlx"
    printf '#include <stdint.h>\ntypedef uint16_t float16_t;\ntypedef uint16_t bfloat16_t;\n' >"$mlx/all.h"
    printf '#include "%s"\n' "$mlx_c"/mlx/c/*.h >>"$mlx/all.h"
    bindgen "$mlx/all.h" --size_t-is-usize --no-layout-tests --allowlist-{function,type}'=_?mlx_.*' \
        --blocklist-type float16_t --raw-line '#[derive(Clone, Copy, Default)] #[repr(C)] pub struct float16_t(pub u16);' \
        --output "$mlx/bindings.partial" -- -I"$mlx_c" -DHAS_FLOAT16 -DHAS_BFLOAT16 
    mv "$mlx/bindings.partial" "$mlx/bindings.rs"
fi
