//! The pairwise term of a factorization machine, computed in time linear in the number of ids.

use crate::data::Rows;

/// Adds to each row's entry in `scores` the dot products of the `factors` of all pairs of its ids, weighted by the
/// values of both ids. Overwrites `sums` with each row's weighted sum of factors, which [`compute_gradients`] requires.
pub(super) fn add_scores(rows: &Rows, factors: &[f32], dim: usize, sums: &mut Vec<f32>, scores: &mut [f32]) {
    sums.clear();
    sums.resize(rows.len() * dim, 0.0);
    let mut products = vec![0.0; dim];
    for (row, (sum, score)) in sums.chunks_exact_mut(dim).zip(scores).enumerate() {
        products.fill(0.0);
        for index in rows.get_id_range(row) {
            let value = rows.get_value(index);
            for ((factor, sum), product) in factors[index * dim..][..dim].iter().zip(&mut *sum).zip(&mut products) {
                *product += *sum * (value * factor);
                *sum += value * factor;
            }
        }
        *score += products.iter().sum::<f32>();
    }
}

/// Overwrites `factors` with their gradients. `score_gradients` holds the derivative of each row's loss with respect to
/// its score. Each occurrence of an id adds the penalty `l2 / 2` times the squared norm of its factors.
pub(super) fn compute_gradients(
    rows: &Rows,
    factors: &mut [f32],
    dim: usize,
    sums: &[f32],
    score_gradients: &[f32],
    l2: f32,
) {
    for (row, (sum, score_gradient)) in sums.chunks_exact(dim).zip(score_gradients).enumerate() {
        for index in rows.get_id_range(row) {
            let value = rows.get_value(index);
            for (factor, sum) in factors[index * dim..][..dim].iter_mut().zip(sum) {
                *factor = score_gradient * value * (sum - value * *factor) + l2 * *factor;
            }
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn scores_and_gradients_match_the_sum_over_pairs() {
        let values = vec![1.0, 0.5, -2.0];
        let rows = Rows { labels: vec![1.0], offsets: vec![0, 3], ids: vec![7, 8, 9], values, fields: Vec::new() };
        let compute_reference = |v: &[f32]| {
            let compute_pair_term = |(a, b): (usize, usize)| {
                rows.values[a] * rows.values[b] * (v[2 * a] * v[2 * b] + v[2 * a + 1] * v[2 * b + 1])
            };
            [(0, 1), (0, 2), (1, 2)].map(compute_pair_term).iter().sum::<f32>()
        };
        let factors = [0.5, -1.0, 2.0, 0.25, -0.75, 1.5];
        let (mut sums, mut scores, mut gradients) = (Vec::new(), [10.0], factors);
        add_scores(&rows, &factors, 2, &mut sums, &mut scores);
        assert_eq!(scores, [10.0 + compute_reference(&factors)]);
        compute_gradients(&rows, &mut gradients, 2, &sums, &[3.0], 0.5);
        for index in 0..factors.len() {
            let mut perturbed = factors;
            perturbed[index] += 1.0;
            assert_eq!(
                gradients[index],
                3.0 * (compute_reference(&perturbed) - compute_reference(&factors)) + 0.5 * factors[index]
            );
        }
    }
}
