//! The interface of a layer.

use core::ops::Range;

use crate::Result;
use crate::debug::impl_debug;

/// The purpose of a forward pass.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Phase {
    /// A backward pass may follow.
    Training,
    /// Only the outputs are needed.
    Evaluation,
}

/// One function of a model. It has as many output rows as input rows.
///
/// The network owns all values and gradients, and passes them as flat, row-major slices. In a pass a layer is called
/// once per micro-batch, in order, even for a micro-batch without rows, so it may call collectives. Its backward calls
/// follow all of its forward calls.
pub trait Layer {
    /// Returns the output's width, given the widths of the `inputs` and the lengths of the `parameters`, or an error if
    /// the layer does not support those shapes.
    fn width(&self, inputs: &[usize], parameters: &[usize]) -> Result<usize>;

    /// Whether [`backward`](Self::backward) writes a gradient for the input at `input_index`. If not, none is stored or
    /// summed for this layer, and another reader of that input must write one.
    fn gives_gradient(&self, input_index: usize) -> bool {
        let _ = input_index;
        true
    }

    /// Computes the output.
    fn forward(&mut self, call: Forward<'_>) -> Result<()>;

    /// Computes the gradients of the inputs and the parameters.
    fn backward(&mut self, call: Backward<'_, '_>) -> Result<()>;
}

/// The arguments of [`Layer::forward`].
#[non_exhaustive]
pub struct Forward<'a> {
    /// Whether this is training.
    pub phase: Phase,
    /// The index of the micro-batch.
    pub micro_batch: usize,
    /// The rows of the pass that the slices hold.
    pub rows: Range<usize>,
    /// The inputs, in the order declared.
    pub inputs: &'a [&'a [f32]],
    /// The parameters, in the order declared.
    pub parameters: &'a [&'a [f32]],
    /// The buffer to overwrite with the output.
    pub output: &'a mut [f32],
}

impl_debug!([] Forward<'_> { phase, micro_batch, rows });

/// The arguments of [`Layer::backward`].
#[non_exhaustive]
pub struct Backward<'a, 'g> {
    /// The index of the micro-batch.
    pub micro_batch: usize,
    /// The rows of the pass that the slices hold.
    pub rows: Range<usize>,
    /// The inputs of the forward call.
    pub inputs: &'a [&'a [f32]],
    /// The parameters of the forward call.
    pub parameters: &'a [&'a [f32]],
    /// The output of the forward call.
    pub output: &'a [f32],
    /// The gradient of the output, summed over its readers.
    pub output_gradient: &'a [f32],
    /// The buffers to overwrite with the inputs' gradients. There is none for a [`Node::input`](super::Node::input), or
    /// where [`Layer::gives_gradient`] returns false.
    pub input_gradients: &'a mut [Option<&'g mut [f32]>],
    /// The accumulators of the parameters' gradients. They are zero before the first micro-batch.
    pub parameter_gradients: &'a mut [&'g mut [f32]],
}

impl_debug!([] Backward<'_, '_> { micro_batch, rows });

/// Implements [`Layer`] for a pointer to one.
macro_rules! impl_layer_for_pointer {
    ($pointer:ty) => {
        impl<L: Layer + ?Sized> Layer for $pointer {
            fn width(&self, inputs: &[usize], parameters: &[usize]) -> Result<usize> {
                (**self).width(inputs, parameters)
            }

            fn gives_gradient(&self, input_index: usize) -> bool {
                (**self).gives_gradient(input_index)
            }

            fn forward(&mut self, call: Forward<'_>) -> Result<()> {
                (**self).forward(call)
            }

            fn backward(&mut self, call: Backward<'_, '_>) -> Result<()> {
                (**self).backward(call)
            }
        }
    };
}

impl_layer_for_pointer!(&mut L);
#[cfg(feature = "alloc")]
impl_layer_for_pointer!(alloc::boxed::Box<L>);
