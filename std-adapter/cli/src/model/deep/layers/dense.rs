//! The fully connected layer.

use embersync::network::{Backward, Forward, Layer};
use embersync::{Result, ensure};

use super::vector::add_elementwise;
use crate::model::gemm::Matrix;

/// A linear layer. Its parameters are an `input_width` × `output_width` weight matrix and, if `has_bias`, a bias.
#[derive(Clone, Copy)]
pub(in crate::model::deep) struct Dense {
    pub(in crate::model::deep) input_width: usize,
    pub(in crate::model::deep) output_width: usize,
    pub(in crate::model::deep) has_bias: bool,
}

impl Dense {
    fn compute_output(self, input: &[f32], parameters: &[&[f32]], output: &mut [f32]) {
        Matrix::new(input, self.input_width).multiply(Matrix::new(parameters[0], self.output_width), output);
        if let Some(bias) = parameters.get(1) {
            output.chunks_exact_mut(self.output_width).for_each(|row| add_elementwise(row, bias));
        }
    }

    fn add_parameter_gradients(self, call: &mut Backward<'_, '_>) {
        let gradient = Matrix::new(call.output_gradient, self.output_width);
        Matrix::new(call.inputs[0], self.input_width).transposed().multiply_add(gradient, call.parameter_gradients[0]);
        if let Some(bias_gradient) = call.parameter_gradients.get_mut(1) {
            call.output_gradient.chunks_exact(self.output_width).for_each(|row| add_elementwise(bias_gradient, row));
        }
    }

    fn write_input_gradient(self, call: &mut Backward<'_, '_>) {
        if let Some(input_gradient) = &mut call.input_gradients[0] {
            let weights = Matrix::new(call.parameters[0], self.output_width);
            Matrix::new(call.output_gradient, self.output_width).multiply(weights.transposed(), input_gradient);
        }
    }
}

impl Layer for Dense {
    fn width(&self, inputs: &[usize], parameters: &[usize]) -> Result<usize> {
        let (width, expected_lens) = (
            self.input_width,
            &[self.input_width * self.output_width, self.output_width][..1 + usize::from(self.has_bias)],
        );
        ensure!(
            inputs == [width] && parameters == expected_lens,
            Mismatch,
            "expected input widths [{width}] and parameter lengths {expected_lens:?}, got {inputs:?} and {parameters:?}"
        );
        Ok(self.output_width)
    }

    fn forward(&mut self, call: Forward<'_>) -> Result<()> {
        self.compute_output(call.inputs[0], call.parameters, call.output);
        Ok(())
    }

    fn backward(&mut self, mut call: Backward<'_, '_>) -> Result<()> {
        self.add_parameter_gradients(&mut call);
        self.write_input_gradient(&mut call);
        Ok(())
    }
}

/// Half of a [`Dense`] layer. Each half computes half of the output rows and either the input gradient or the parameter
/// gradients. All its other values are zero, so the sum of the two halves is bit-identical to the whole layer.
#[derive(Clone, Copy)]
pub(in crate::model::deep) enum DenseHalf {
    First(Dense),
    Second(Dense),
}

impl Layer for DenseHalf {
    fn width(&self, inputs: &[usize], parameters: &[usize]) -> Result<usize> {
        let (Self::First(dense) | Self::Second(dense)) = self;
        dense.width(inputs, parameters)
    }

    fn gives_gradient(&self, _: usize) -> bool {
        matches!(self, Self::First(_))
    }

    fn forward(&mut self, call: Forward<'_>) -> Result<()> {
        let (dense, rows) = match *self {
            Self::First(dense) => (dense, 0..call.rows.len() / 2),
            Self::Second(dense) => (dense, call.rows.len() / 2..call.rows.len()),
        };
        let get_range = |width: usize| rows.start * width..rows.end * width;
        call.output.fill(0.0);
        dense.compute_output(
            &call.inputs[0][get_range(dense.input_width)],
            call.parameters,
            &mut call.output[get_range(dense.output_width)],
        );
        Ok(())
    }

    fn backward(&mut self, mut call: Backward<'_, '_>) -> Result<()> {
        match self {
            Self::First(dense) => dense.write_input_gradient(&mut call),
            Self::Second(dense) => dense.add_parameter_gradients(&mut call),
        }
        Ok(())
    }
}
