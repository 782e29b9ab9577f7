//! The pairwise interaction layer of DeepFM.

use embersync::network::{Backward, Forward, Layer};
use embersync::{Result, ensure};

use crate::data::Rows;
use crate::model::pairwise;

/// Sums the dot products of all pairs of a row's fields. The backward pass adds `l2` times each input to its gradient.
pub(in crate::model::deep) struct Interactions {
    field_count: usize,
    dim: usize,
    l2: f32,
    /// The row offsets of the last forward call, with one entry per field.
    rows: Rows,
    /// The sum of the field embeddings of each row.
    sums: Vec<f32>,
}

impl Interactions {
    pub(in crate::model::deep) fn new(field_count: usize, dim: usize, l2: f32) -> Self {
        Self { field_count, dim, l2, rows: Rows::default(), sums: Vec::new() }
    }
}

impl Layer for Interactions {
    fn width(&self, inputs: &[usize], parameters: &[usize]) -> Result<usize> {
        let width = self.field_count * self.dim;
        ensure!(
            inputs == [width] && parameters.is_empty(),
            Mismatch,
            "expected input widths [{width}] and no parameters, got {inputs:?} and {parameters:?}"
        );
        Ok(1)
    }

    fn forward(&mut self, call: Forward<'_>) -> Result<()> {
        ensure!(
            call.micro_batch == 0,
            Invalid,
            "the interaction layer requires one micro-batch, got index {}",
            call.micro_batch
        );
        self.rows.labels.resize(call.rows.len(), 0.0);
        self.rows.offsets.clear();
        self.rows.offsets.extend((0..=call.rows.len()).map(|row| row * self.field_count));
        call.output.fill(0.0);
        pairwise::add_scores(&self.rows, call.inputs[0], self.dim, &mut self.sums, call.output);
        Ok(())
    }

    fn backward(&mut self, call: Backward<'_, '_>) -> Result<()> {
        if let Some(gradients) = &mut call.input_gradients[0] {
            gradients.copy_from_slice(call.inputs[0]);
            pairwise::compute_gradients(&self.rows, gradients, self.dim, &self.sums, call.output_gradient, self.l2);
        }
        Ok(())
    }
}
