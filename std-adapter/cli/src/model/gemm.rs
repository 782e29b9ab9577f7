//! Matrix multiplication with shape checks.
//!
//! `matrixmultiply` accumulates each entry sequentially in blocks of 256 terms, for any vector width and cache size. So
//! results are bit-identical on all CPUs with fused multiply-add, provided that `alpha` and `beta` are 0 or 1.

/// A strided matrix view of a slice.
#[derive(Clone, Copy)]
pub(super) struct Matrix<'a> {
    values: &'a [f32],
    shape: [usize; 2],
    strides: [isize; 2],
}

impl<'a> Matrix<'a> {
    /// Views `values` as row-major rows of `width` values. An incomplete last row is ignored.
    pub(super) fn new(values: &'a [f32], width: usize) -> Self {
        Self { values, shape: [values.len() / width, width], strides: [width as isize, 1] }
    }

    pub(super) fn transposed(mut self) -> Self {
        self.shape.reverse();
        self.strides.reverse();
        self
    }

    /// `output = self · right`
    pub(super) fn multiply(self, right: Self, output: &mut [f32]) {
        self.compute_gemm(right, 0.0, output);
    }

    /// `output += self · right`
    pub(super) fn multiply_add(self, right: Self, output: &mut [f32]) {
        self.compute_gemm(right, 1.0, output);
    }

    fn compute_gemm(self, right: Self, beta: f32, output: &mut [f32]) {
        let ([row_count, inner_len], [right_row_count, column_count]) = (self.shape, right.shape);
        assert!(
            inner_len == right_row_count && Some(output.len()) == row_count.checked_mul(column_count),
            "cannot multiply {row_count}×{inner_len} by {right_row_count}×{column_count} into {} values",
            output.len()
        );
        let (a, [a_row_stride, a_column_stride]) = (self.values.as_ptr(), self.strides);
        let (b, [b_row_stride, b_column_stride]) = (right.values.as_ptr(), right.strides);
        let (c, c_row_stride) = (output.as_mut_ptr(), column_count as isize);
        // SAFETY: `new` bounds each shape by its slice, and `output` is exclusively borrowed and has the checked
        // length.
        unsafe {
            matrixmultiply::sgemm(
                row_count,
                inner_len,
                column_count,
                1.0,
                a,
                a_row_stride,
                a_column_stride,
                b,
                b_row_stride,
                b_column_stride,
                beta,
                c,
                c_row_stride,
                1,
            );
        }
    }
}
