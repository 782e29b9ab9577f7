//! Batch normalization over the rows of all workers.

use embersync::network::{Backward, Forward, Layer, Phase};
use embersync::{Group, Reduce, Result, ensure};

/// The learning rate of the SGD optimizer, without momentum, that updates the running statistics.
pub(in crate::model::deep) const MOMENTUM: f32 = 0.1;
const EPSILON: f64 = 1e-5;

/// Normalizes each column to mean 0 and variance 1, then scales and shifts it. Both parameters are initialized to zero:
///
/// - The weights have two rows: the scale minus 1, and the shift.
/// - The running statistics, which evaluation uses, have three rows: moving averages of a step's row count, sum and sum
///   of squared deviations. Dividing by the first weights each step by its row count and removes the initialization
///   bias. Their pseudo-gradient is the running value minus the value of the current step.
pub(in crate::model::deep) struct BatchNorm {
    width: usize,
    /// The group of all workers, or `None` if the statistics are local.
    group: Option<Group>,
    /// The three rows of statistics that the last forward call used.
    statistics: Vec<f64>,
    means: Vec<f32>,
    inverse_stds: Vec<f32>,
    /// Two rows of column sums followed by the row count, contiguous so that one all-reduce covers them.
    sums: Vec<f64>,
}

impl BatchNorm {
    pub(in crate::model::deep) const WEIGHT_ROWS: usize = 2;
    pub(in crate::model::deep) const RUNNING_ROWS: usize = 3;

    pub(in crate::model::deep) fn new(width: usize, group: Option<Group>) -> Self {
        let (statistics, sums) = (vec![0.0; Self::RUNNING_ROWS * width], vec![0.0; 2 * width + 1]);
        Self { width, group, statistics, means: vec![0.0; width], inverse_stds: vec![0.0; width], sums }
    }

    /// Sets `sums` to the column sums of `first` and of `first * second`. `f64` limits the cancellation error when the
    /// squared mean is subtracted to obtain the variance.
    fn sum_columns(&mut self, first: &[f32], second: &[f32]) {
        self.sums.fill(0.0);
        self.sums[2 * self.width] = (first.len() / self.width) as f64;
        let (sums, products) = self.sums.split_at_mut(self.width);
        for (first, second) in first.chunks_exact(self.width).zip(second.chunks_exact(self.width)) {
            for (((sum, product), &a), &b) in sums.iter_mut().zip(&mut *products).zip(first).zip(second) {
                *sum += f64::from(a);
                *product += f64::from(a) * f64::from(b);
            }
        }
    }

    /// All-reduces `sums` over the workers, and returns the total row count.
    fn all_reduce_sums(&mut self) -> Result<f64> {
        self.group.iter_mut().try_for_each(|group| group.all_reduce(&mut self.sums, Reduce::Sum))?;
        Ok(self.sums[2 * self.width])
    }

    fn compute_statistics(&mut self, input: &[f32]) -> Result<()> {
        self.sum_columns(input, input);
        let (row_count, width) = (self.all_reduce_sums()?, self.width);
        for column in 0..width {
            let (sum, squares) = (self.sums[column], self.sums[width + column]);
            self.statistics[column] = row_count;
            self.statistics[width + column] = sum;
            self.statistics[2 * width + column] = squares - sum * sum / row_count.max(1.0);
        }
        Ok(())
    }

    /// Returns the sum of output gradients times normalized inputs in `column`, computed from `sums`.
    fn compute_scale_gradient(&self, column: usize) -> f64 {
        let centered = self.sums[self.width + column] - f64::from(self.means[column]) * self.sums[column];
        centered * f64::from(self.inverse_stds[column])
    }
}

impl Layer for BatchNorm {
    fn width(&self, inputs: &[usize], parameters: &[usize]) -> Result<usize> {
        let (width, expected_lens) =
            (self.width, [Self::WEIGHT_ROWS, Self::RUNNING_ROWS].map(|row_count| row_count * self.width));
        ensure!(
            inputs == [width] && parameters == expected_lens,
            Mismatch,
            "expected input widths [{width}] and parameter lengths {expected_lens:?}, got {inputs:?} and {parameters:?}"
        );
        Ok(width)
    }

    fn forward(&mut self, call: Forward<'_>) -> Result<()> {
        ensure!(
            call.micro_batch == 0,
            Invalid,
            "batch normalization requires one micro-batch, got index {}",
            call.micro_batch
        );
        let width = self.width;
        match call.phase {
            Phase::Training => self.compute_statistics(call.inputs[0])?,
            Phase::Evaluation => self
                .statistics
                .iter_mut()
                .zip(call.parameters[1])
                .for_each(|(statistic, &running)| *statistic = running.into()),
        }
        for column in 0..width {
            let [row_count, sum, squared_deviations] = [0, 1, 2].map(|row| self.statistics[row * width + column]);
            let (mean, variance) =
                if row_count > 0.0 { (sum / row_count, (squared_deviations / row_count).max(0.0)) } else { (0.0, 1.0) };
            (self.means[column], self.inverse_stds[column]) = (mean as f32, (variance + EPSILON).sqrt().recip() as f32);
        }
        let (scales, shifts) = call.parameters[0].split_at(width);
        let (shifts, means, inverse_stds) = (&shifts[..width], &self.means[..width], &self.inverse_stds[..width]);
        for (input, output) in call.inputs[0].chunks_exact(width).zip(call.output.chunks_exact_mut(width)) {
            for column in 0..width {
                output[column] =
                    (input[column] - means[column]) * inverse_stds[column] * (1.0 + scales[column]) + shifts[column];
            }
        }
        Ok(())
    }

    fn backward(&mut self, call: Backward<'_, '_>) -> Result<()> {
        let width = self.width;
        for ((gradient, running), current) in
            call.parameter_gradients[1].iter_mut().zip(call.parameters[1]).zip(&self.statistics)
        {
            *gradient += running - *current as f32;
        }
        // The servers sum the weight gradients over the workers, so these use only the local rows.
        self.sum_columns(call.output_gradient, call.inputs[0]);
        for column in 0..width {
            call.parameter_gradients[0][column] += self.compute_scale_gradient(column) as f32;
            call.parameter_gradients[0][width + column] += self.sums[column] as f32;
        }

        let row_count = self.all_reduce_sums()?;
        let Some(gradients) = &mut call.input_gradients[0] else { return Ok(()) };
        let averages: Vec<_> = (0..width)
            .map(|column| [self.sums[column], self.compute_scale_gradient(column)].map(|sum| (sum / row_count) as f32))
            .collect();
        let (scales, means, inverse_stds) =
            (&call.parameters[0][..width], &self.means[..width], &self.inverse_stds[..width]);
        let row_pairs = call.inputs[0].chunks_exact(width).zip(call.output_gradient.chunks_exact(width));
        for ((input, output_gradient), input_gradient) in row_pairs.zip(gradients.chunks_exact_mut(width)) {
            for (column, [shift_gradient, scale_gradient]) in averages.iter().enumerate() {
                let normalized = (input[column] - means[column]) * inverse_stds[column];
                input_gradient[column] = (1.0 + scales[column])
                    * inverse_stds[column]
                    * (output_gradient[column] - shift_gradient - normalized * scale_gradient);
            }
        }
        Ok(())
    }
}
