"""Makes the fixture of the unpacking tests: one row in each format, and its decoded values."""

from pathlib import Path

import gguf
import mlx.core as mx
import numpy as np
from numpy.typing import NDArray

FIXTURE = Path(__file__).parent.parent / "crates/plan/src/format/rows.tsv"
COLUMNS = 512
BLOCKS = "Q4_0 Q4_1 Q5_0 Q5_1 Q8_0 Q2_K Q3_K Q4_K Q5_K Q6_K IQ4_NL IQ4_XS MXFP4".split()  # noqa: SIM905
AFFINE = [(2, 32, "bf16"), (3, 64, "f16"), (4, 64, "bf16"), (4, 32, "f16"), (4, 128, "f32")]
AFFINE += [(5, 128, "bf16"), (6, 64, "bf16"), (8, 64, "bf16"), (8, 32, "f32"), (8, 128, "f16")]
FLOATS = {"bf16": mx.bfloat16, "f16": mx.float16, "f32": mx.float32}

random = np.random.default_rng(0)


def line(name: str, planes: list[bytes], values: NDArray[np.float32]) -> str:
    """A format's name, its stored planes and its values as `f32`, in hexadecimal."""
    parts = [*planes, b"", b""][:3] + [values.astype(np.float32).tobytes()]
    return "\t".join([name, *(part.hex() for part in parts)])


def gguf_row(name: str) -> str:
    """Random bytes reach every bit of a block, which a quantizer's output need not."""
    kind = gguf.GGMLQuantizationType[name]
    columns, size = gguf.GGML_QUANT_SIZES[kind]
    while True:
        data = random.integers(0, 256, COLUMNS // columns * size, dtype=np.uint8)
        with np.errstate(all="ignore"):
            values = gguf.dequantize(data, kind)
        if np.isfinite(values).all():
            return line(name, [data.tobytes()], values)


def mlx_row(name: str, dtype: str, **settings: object) -> str:
    """MLX quantizes weights whose size varies along the row, and decodes them in float32."""
    weights = random.normal(size=(1, COLUMNS)) * np.geomspace(1e-2, 10, COLUMNS)
    data, *factors = mx.quantize(mx.array(weights).astype(FLOATS[dtype]), **settings)
    widened = [part if part.dtype == mx.uint8 else part.astype(mx.float32) for part in factors]
    values = mx.dequantize(data, *widened, dtype=mx.float32, **settings)
    planes = [np.asarray(part.view(mx.uint8)).tobytes() for part in (data, *factors)]
    return line(name, planes, np.asarray(values))


def main() -> None:
    """Writes one line for each quantized format."""
    lines = [gguf_row(name) for name in BLOCKS]
    lines += [mlx_row(mode, "f32", mode=mode) for mode in ("mxfp4", "mxfp8", "nvfp4")]
    for bits, group, dtype in AFFINE:
        name = f"{bits}-bit (group {group}, {dtype} scales)"
        lines.append(mlx_row(name, dtype, bits=bits, group_size=group))
    FIXTURE.write_text("\n".join(lines) + "\n")


if __name__ == "__main__":
    main()
