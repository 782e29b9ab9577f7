//! `embersync predict`.

use std::io::{self, Write};
use std::path::PathBuf;

use embersync::{Job, Result, ensure, error};
use simd_csv::{ByteRecord, Writer};

use super::output::{escape_formula, print_note, print_warning};
use super::saved_run::SavedRun;
use crate::data::{PredictionInput, PredictionOptions, ReadOptions, UnseenIdSampler};

#[derive(clap::Args)]
pub(crate) struct Predict {
    /// The directory of `train --checkpoint`, or one checkpoint inside it
    #[arg(long, value_name = "DIR")]
    checkpoint: PathBuf,
    /// Rows with the columns or entries of the training files, with or without their label
    file: PathBuf,
    #[command(flatten)]
    options: PredictionOptions,
    #[command(flatten)]
    read: ReadOptions,
}

impl Predict {
    pub(crate) fn run(&self) -> Result<()> {
        let run = SavedRun::open(&self.checkpoint)?;
        let settings = run.record.settings.clone();
        let input = self.read.for_prediction(&settings.schema).open_input(&self.file)?;
        let input = PredictionInput::new(input, &settings.schema, &self.options)?;
        let job = Job::local()?;
        let mut model = run.load_model(&job)?;
        drop(run);

        let (mut scores, mut output, mut line) = (Vec::new(), Vec::new(), ByteRecord::new());
        let (mut is_pipe_closed, mut row_number, mut sampler) = (false, 0u64, UnseenIdSampler::default());
        let result = input.read_batches(print_note, |rows, kept_cells| {
            model.score_batch(rows, &mut scores)?;
            for score in &scores {
                row_number += 1;
                let file = self.file.display();
                ensure!(
                    score.is_finite(),
                    NotFinite,
                    "{file}, row {row_number}: its values are too large for the model"
                );
            }
            sampler.add_rows(rows);
            output.clear();
            let mut writer = Writer::from_writer(&mut output);
            let mut cells = kept_cells.iter();
            let result = scores.iter().try_for_each(|&score| {
                line.clear();
                let row_cells = cells.by_ref().take(kept_cells.len() / rows.len());
                row_cells.for_each(|cell| line.push_field(&escape_formula(cell)));
                line.push_field(settings.model.objective.compute_prediction(score).to_string().as_bytes());
                writer.write_byte_record(&line).map_err(io::Error::other)
            });
            let result = result.and_then(|()| writer.flush());
            drop(writer);
            result.and_then(|()| io::stdout().write_all(&output)).map_err(|cause| {
                is_pipe_closed = cause.kind() == io::ErrorKind::BrokenPipe;
                error!(Io, "cannot write the predictions: {cause}")
            })
        });
        // A consumer such as `head` closes the pipe early, which is not an error.
        if is_pipe_closed { Ok(()) } else { result }?;
        if let Some(warning) = input.check_unseen_ids(&sampler, model.id_weights())? {
            print_warning(format_args!("{warning}"));
        }
        job.finish()
    }
}
