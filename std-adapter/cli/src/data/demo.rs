//! The synthetic click log of `train --demo`.

use std::io::{BufWriter, Write};

use embersync::Result;

use super::input_file::InputFile;
use super::random::Random;

const ROW_COUNT: u32 = 200_000;
/// The name and cardinality of each column.
const COLUMNS: [(&str, u32); 8] = [
    ("user", 20_000),
    ("ad", 2_000),
    ("site", 500),
    ("city", 200),
    ("topic", 30),
    ("hour", 24),
    ("position", 6),
    ("device", 4),
];
/// The indexes of the columns with a pairwise interaction, which `fm` can learn and `lr` cannot.
const INTERACTIONS: [(usize, usize); 2] = [(1, 7), (4, 5)];
const BASE_LOG_ODDS: f64 = -1.5;

/// Writes the click log to a temporary file. Its contents are deterministic.
pub(crate) fn generate_click_log() -> Result<InputFile> {
    // The stream names are hashed into the seeds, so changing one changes the data.
    let (weights, factors) = (Random::new(0, "effects"), Random::new(0, "tastes"));
    let mut random = Random::new(0, "clicks");
    let get_coefficient =
        |stream: Random, column: usize, value: u64| 2.0 * stream.derive_stream(column as u64).get_f64(value) - 1.0;
    InputFile::create_temporary("a generated click log", |file| {
        let mut writer = BufWriter::new(file);
        writeln!(writer, "click,{}", COLUMNS.map(|(name, _)| name).join(","))?;
        for _ in 0..ROW_COUNT {
            // Log-uniform values approximate the long tail of real logs.
            let values =
                COLUMNS.map(|(_, cardinality)| libm::pow(f64::from(cardinality + 1), random.next_f64()) as u64);
            let get_factor = |column: usize| get_coefficient(factors, column, values[column]);
            let linear_term: f64 =
                values.iter().enumerate().map(|(column, &value)| get_coefficient(weights, column, value)).sum();
            let pairwise_term: f64 = INTERACTIONS.iter().map(|&(a, b)| get_factor(a) * get_factor(b)).sum();
            let log_odds = BASE_LOG_ODDS + 0.8 * linear_term + 2.0 * pairwise_term;
            write!(writer, "{}", u8::from(random.next_f64() < 1.0 / (1.0 + libm::exp(-log_odds))))?;
            values.iter().try_for_each(|value| write!(writer, ",{value}"))?;
            writeln!(writer)?;
        }
        writer.flush()
    })
}
