//! The options of an export, and the conversion of its weights to smaller types.

use std::collections::BTreeMap;

use half::{bf16, f16};
use safetensors::Dtype;

use crate::{Result, ensure};

/// The bytes of the `f32` scale and the `f32` minimum that end a row of [`ExportDtype::Int8`].
const INT8_SUFFIX_BYTES: usize = 8;
/// Keeps the inverse scale of a constant row finite. PyTorch has the same constant.
const INT8_EPSILON: f32 = 1e-8;

/// The type of the weights in an export. Values are rounded to the nearest, with ties to even.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub enum ExportDtype {
    /// The exact weights. This is the only type that can be opened or loaded again.
    #[default]
    F32,
    /// IEEE half precision, whose largest value is 65,504.
    F16,
    /// bfloat16: the range of `f32`, with 8 significant bits.
    Bf16,
    /// Row-wise quantization, as PyTorch's quantized embedding bag reads it. A row is a `u8` for each weight, an `f32`
    /// scale and an `f32` minimum, and a weight is `minimum + scale * byte`.
    Int8,
}

/// The options of [`Checkpoint::export_with`](super::Checkpoint::export_with).
#[derive(Clone, Debug, Default)]
pub struct ExportOptions {
    pub(super) dtype: ExportDtype,
    pub(super) metadata: BTreeMap<String, String>,
}

impl ExportOptions {
    /// Sets the type of the weights.
    #[must_use]
    pub fn dtype(self, dtype: ExportDtype) -> Self {
        Self { dtype, ..self }
    }

    /// Adds an entry to the metadata of the safetensors file. The key `embersync` is reserved.
    #[must_use]
    pub fn metadata(mut self, key: impl Into<String>, value: impl Into<String>) -> Self {
        self.metadata.insert(key.into(), value.into());
        self
    }
}

impl ExportDtype {
    /// Returns the element type and the number of columns of the tensor for rows of `dim` weights.
    pub(super) fn get_tensor_layout(self, dim: usize) -> (Dtype, usize) {
        match self {
            Self::F32 => (Dtype::F32, dim),
            Self::F16 => (Dtype::F16, dim),
            Self::Bf16 => (Dtype::BF16, dim),
            Self::Int8 => (Dtype::U8, dim + INT8_SUFFIX_BYTES),
        }
    }

    /// Appends the encoding of `row` to `output`. A weight that would become infinite is an error.
    pub(super) fn encode_row(self, row: &[f32], output: &mut Vec<u8>) -> Result<()> {
        match self {
            Self::F32 => output.extend_from_slice(bytemuck::cast_slice(row)),
            Self::F16 | Self::Bf16 => {
                for &weight in row {
                    let (bytes, is_finite) = if self == Self::F16 {
                        let value = f16::from_f32(weight);
                        (value.to_le_bytes(), value.is_finite())
                    } else {
                        let value = bf16::from_f32(weight);
                        (value.to_le_bytes(), value.is_finite())
                    };
                    ensure!(is_finite, NotFinite, "the weight {weight:?} is outside the range of {self:?}");
                    output.extend_from_slice(&bytes);
                }
            }
            Self::Int8 => {
                let min = row.iter().copied().fold(f32::INFINITY, f32::min);
                let max = row.iter().copied().fold(f32::NEG_INFINITY, f32::max);
                let range = max - min;
                ensure!(range.is_finite(), NotFinite, "the weights from {min:?} to {max:?} are too far apart for Int8");
                let inverse_scale = 255.0 / (range + INT8_EPSILON);
                output.extend(row.iter().map(|weight| ((weight - min) * inverse_scale).round_ties_even() as u8));
                output.extend([range / 255.0, min].map(f32::to_le_bytes).as_flattened());
            }
        }
        Ok(())
    }
}
