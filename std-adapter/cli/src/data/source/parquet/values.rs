//! Formats Parquet values as the text that a CSV export of them has.

use std::io::Write;

use chrono::DateTime;
use half::f16;
use parquet::basic::{ConvertedType, LogicalType, TimeUnit};
use parquet::data_type::{ByteArray, FixedLenByteArray, Int96};
use parquet::errors::{ParquetError, Result};
use parquet::schema::types::ColumnDescriptor;

const SECONDS_PER_DAY: i64 = 86_400;
const NANOSECONDS_PER_SECOND: i64 = 1_000_000_000;
/// The precision of the widest decimal type, which has 256 bits.
const MAX_DECIMAL_SCALE: usize = 76;

/// The meaning of the physical values of a column.
#[derive(Clone, Copy)]
pub(super) enum ValueFormat {
    Plain,
    Unsigned,
    Decimal { scale: usize },
    Date,
    Timestamp { units_per_second: i64 },
    Float16,
    Uuid,
}

impl ValueFormat {
    pub(super) fn from_descriptor(descriptor: &ColumnDescriptor) -> Result<Self> {
        Ok(match (descriptor.logical_type_ref(), descriptor.converted_type()) {
            (Some(LogicalType::Timestamp(timestamp)), _) => {
                let units_per_second = match timestamp.unit {
                    TimeUnit::MILLIS => 1000,
                    TimeUnit::MICROS => 1_000_000,
                    TimeUnit::NANOS => NANOSECONDS_PER_SECOND,
                };
                Self::Timestamp { units_per_second }
            }
            (Some(LogicalType::Float16), _) => Self::Float16,
            (Some(LogicalType::Uuid), _) => Self::Uuid,
            (_, ConvertedType::TIMESTAMP_MILLIS) => Self::Timestamp { units_per_second: 1000 },
            (_, ConvertedType::TIMESTAMP_MICROS) => Self::Timestamp { units_per_second: 1_000_000 },
            (_, ConvertedType::DATE) => Self::Date,
            (_, ConvertedType::UINT_32 | ConvertedType::UINT_64) => Self::Unsigned,
            (_, ConvertedType::DECIMAL) => match usize::try_from(descriptor.type_scale()) {
                Ok(scale @ ..=MAX_DECIMAL_SCALE) => Self::Decimal { scale },
                _ => return Err(ParquetError::General(format!("invalid decimal scale {}", descriptor.type_scale()))),
            },
            _ => Self::Plain,
        })
    }
}

/// A physical value of Parquet.
pub(super) trait AppendText {
    /// Appends the text of this value to `output`. NaN is a missing value, and has no text.
    fn append_text(&self, format: ValueFormat, output: &mut Vec<u8>) -> Result<()>;
}

impl AppendText for bool {
    #[inline]
    fn append_text(&self, _: ValueFormat, output: &mut Vec<u8>) -> Result<()> {
        output.extend_from_slice(if *self { b"true" } else { b"false" });
        Ok(())
    }
}

impl AppendText for i32 {
    #[inline]
    fn append_text(&self, format: ValueFormat, output: &mut Vec<u8>) -> Result<()> {
        let value = if let ValueFormat::Unsigned = format { self.cast_unsigned().into() } else { i64::from(*self) };
        value.append_text(format, output)
    }
}

impl AppendText for i64 {
    #[inline]
    fn append_text(&self, format: ValueFormat, output: &mut Vec<u8>) -> Result<()> {
        match format {
            ValueFormat::Unsigned => {
                output.extend_from_slice(itoa::Buffer::new().format(self.cast_unsigned()).as_bytes())
            }
            ValueFormat::Decimal { scale } => append_decimal((*self).into(), scale, output)?,
            ValueFormat::Date => match DateTime::from_timestamp(self.saturating_mul(SECONDS_PER_DAY), 0) {
                Some(time) => write!(output, "{}", time.date_naive())?,
                None => write!(output, "{self}")?,
            },
            ValueFormat::Timestamp { units_per_second } => {
                let nanoseconds = self.rem_euclid(units_per_second) * (NANOSECONDS_PER_SECOND / units_per_second);
                match DateTime::from_timestamp(self.div_euclid(units_per_second), nanoseconds as u32) {
                    Some(time) => write!(output, "{}", time.naive_utc())?,
                    None => write!(output, "{self}")?,
                }
            }
            _ => output.extend_from_slice(itoa::Buffer::new().format(*self).as_bytes()),
        }
        Ok(())
    }
}

/// The timestamp type of Spark and Impala.
impl AppendText for Int96 {
    fn append_text(&self, _: ValueFormat, output: &mut Vec<u8>) -> Result<()> {
        self.to_micros().append_text(ValueFormat::Timestamp { units_per_second: 1_000_000 }, output)
    }
}

impl AppendText for f32 {
    #[inline]
    fn append_text(&self, _: ValueFormat, output: &mut Vec<u8>) -> Result<()> {
        if !self.is_nan() {
            output.extend_from_slice(zmij::Buffer::new().format(*self).as_bytes());
        }
        Ok(())
    }
}

impl AppendText for f64 {
    #[inline]
    fn append_text(&self, _: ValueFormat, output: &mut Vec<u8>) -> Result<()> {
        if !self.is_nan() {
            output.extend_from_slice(zmij::Buffer::new().format(*self).as_bytes());
        }
        Ok(())
    }
}

impl AppendText for ByteArray {
    #[inline]
    fn append_text(&self, format: ValueFormat, output: &mut Vec<u8>) -> Result<()> {
        match (format, self.data()) {
            (ValueFormat::Decimal { scale }, bytes) => append_decimal(decode_big_endian(bytes)?, scale, output)?,
            (ValueFormat::Float16, &[low, high]) => {
                f16::from_le_bytes([low, high]).to_f32().append_text(format, output)?
            }
            (ValueFormat::Uuid, bytes) => {
                for (index, byte) in bytes.iter().enumerate() {
                    write!(output, "{}{byte:02x}", if matches!(index, 4 | 6 | 8 | 10) { "-" } else { "" })?;
                }
            }
            (_, bytes) => output.extend_from_slice(bytes),
        }
        Ok(())
    }
}

impl AppendText for FixedLenByteArray {
    #[inline]
    fn append_text(&self, format: ValueFormat, output: &mut Vec<u8>) -> Result<()> {
        ByteArray::append_text(self, format, output)
    }
}

/// Decodes the two's complement integer `bytes`.
fn decode_big_endian(bytes: &[u8]) -> Result<i128> {
    let sign = -i128::from(bytes.first().is_some_and(|&byte| byte >= 0x80));
    let value = bytes.iter().try_fold(sign, |value, &byte| Some(value.checked_mul(256)? + i128::from(byte)));
    value.ok_or_else(|| ParquetError::General("a decimal has more than 38 digits".into()))
}

/// Appends `unscaled / 10^scale` with `scale` digits after the point.
fn append_decimal(unscaled: i128, scale: usize, output: &mut Vec<u8>) -> Result<()> {
    write!(output, "{}{:02$}", if unscaled < 0 { "-" } else { "" }, unscaled.unsigned_abs(), scale + 1)?;
    if scale > 0 {
        output.insert(output.len() - scale, b'.');
    }
    Ok(())
}
