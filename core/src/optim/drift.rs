//! The movement of an idle row, as a few coefficients that all rows with the same last-write step share.
//!
//! Over idle steps `j = 1..k`, Adam moves a weight by `m · Σ c_j / (√v + x_j)`, where
//! `c_j = a_j·(β1/√β2)^j` and `x_j = eps_j / β2^(j/2)` do not depend on the row. The `c_j` at the
//! points `x_j` form a measure, whose two-point Gauss rule approximates the sum. The error decreases
//! monotonically in `√v`, so one threshold on `√v` determines where the rule is accurate.

/// The largest relative error of the rule, about the rounding error of replaying the steps.
const TOLERANCE: f64 = 2e-7;

/// The combined effect of the steps since a row's last write.
#[derive(Clone, Copy, Debug, Default, bytemuck::Pod, bytemuck::Zeroable)]
#[repr(C)]
pub(super) struct Drift {
    /// The rule is `total / (√v + mean - spread² / (√v + pole))`; with plain momentum, just `total`.
    pub(super) total: f32,
    pub(super) mean: f32,
    pub(super) spread: f32,
    pub(super) pole: f32,
    /// Columns whose `√v` is below this replay the steps.
    pub(super) threshold: f32,
    /// The factors by which the weight, `m` and `v` have decayed.
    pub(super) weight_factor: f32,
    pub(super) m_decay: f32,
    pub(super) v_decay: f32,
}

/// The total mass, mean and central moments of the measure, built from the newest step backwards.
#[derive(Default)]
pub(super) struct Measure {
    total: f64,
    min_point: f64,
    mean: f64,
    second_moment: f64,
    third_moment: f64,
    fourth_moment: f64,
}

impl Measure {
    pub(super) fn add_mass(&mut self, mass: f64, point: f64) {
        if mass == 0.0 {
            return;
        }
        self.min_point = if self.total != 0.0 && self.min_point < point { self.min_point } else { point };
        let inverse_total = 1.0 / (self.total + mass);
        let (new_weight, old_weight) = (mass * inverse_total, self.total * inverse_total);
        let delta = point - self.mean;
        let (shift, square) = (new_weight * delta, delta * delta);
        self.fourth_moment = old_weight
            * (self.fourth_moment - 4.0 * shift * self.third_moment
                + 6.0 * shift * shift * self.second_moment
                + new_weight
                    * square
                    * square
                    * (new_weight * new_weight * new_weight + old_weight * old_weight * old_weight));
        self.third_moment = old_weight
            * (self.third_moment - 3.0 * shift * self.second_moment + shift * square * (old_weight - new_weight));
        self.second_moment = old_weight * (self.second_moment + new_weight * square);
        self.mean = old_weight * self.mean + new_weight * point;
        self.total += mass;
    }

    /// Multiplies every mass by `mass_factor` and every point by `point_factor`.
    pub(super) fn scale(&mut self, mass_factor: f64, point_factor: f64) {
        if self.total == 0.0 {
            return;
        }
        let square = point_factor * point_factor;
        self.total *= mass_factor;
        self.min_point *= point_factor;
        self.mean *= point_factor;
        self.second_moment *= square;
        self.third_moment *= square * point_factor;
        self.fourth_moment *= square * square;
    }

    /// The Gauss rule of this measure, with its threshold.
    pub(super) fn compute_gauss_rule(&self) -> Drift {
        if self.total == 0.0 {
            return Drift { mean: 1.0, pole: 1.0, ..Drift::default() };
        }
        let skew = if self.second_moment > 0.0 { self.third_moment / self.second_moment } else { 0.0 };
        // The relative error is at most `residue / (√v + min_point)⁴`. The last term covers rounding here.
        let variance_squared = self.second_moment * self.second_moment;
        let residue = self.fourth_moment - self.third_moment * skew - variance_squared + 1e-14 * self.fourth_moment;
        // Requiring `√v + min_point` to exceed the spread as well keeps the rule's subtraction accurate.
        let error_bound = residue * (1.0 / TOLERANCE) + variance_squared;
        let min_point_squared = self.min_point * self.min_point;
        let threshold = match error_bound <= min_point_squared * min_point_squared {
            true => 0.0,
            false => libm::sqrt(libm::sqrt(error_bound)) - self.min_point,
        };
        let (spread, pole) = (libm::sqrt(self.second_moment), self.mean + skew);
        // Extreme betas overflow the moments, and then every column replays.
        let lower_bound = if self.min_point > 1e-36 { self.min_point } else { 1e-36 };
        let is_in_range = self.total + self.mean + spread + pole + threshold < 1e30 && self.total < 1e36 * lower_bound;
        Drift {
            total: self.total as f32,
            mean: self.mean as f32,
            spread: spread as f32,
            pole: pole as f32,
            threshold: if is_in_range { threshold as f32 } else { f32::INFINITY },
            ..Drift::default()
        }
    }
}
