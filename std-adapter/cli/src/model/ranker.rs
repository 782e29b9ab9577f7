//! Finds each user's highest-scoring items under an `mf` model.

use embersync::{Result, Table, ensure, error};

use super::gemm::Matrix;
use super::interface::Model;
use crate::data::{Catalog, Subset};

/// Users are scored in batches of about this many scores, within `BATCH_USER_RANGE`.
const BATCH_SCORES: usize = 1 << 20;
const BATCH_USER_RANGE: std::ops::RangeInclusive<usize> = 8..=64;

/// Sets the weight of each user and item of `catalog` to 1 plus the logarithm of its number of training rows. A model
/// of implicit feedback never updates these weights. They are positive, because 0 marks an untrained id. Collective.
pub(crate) fn assign_popularity(model: &dyn Model, catalog: &Catalog, rank: usize) -> Result<()> {
    let ids = catalog.users.ids().iter().chain(catalog.items.ids());
    let counts = catalog.count_rows_before(Subset::Validation).into_iter().flatten();
    let trained_ids = ids.zip(counts).filter(|&(_, row_count)| rank == 0 && row_count > 0);
    let (ids, weights): (Vec<u64>, Vec<f32>) =
        trained_ids.map(|(&id, row_count)| (id, 1.0 + libm::logf(row_count as f32))).unzip();
    model.id_weights().assign(&ids, &weights)
}

/// A copy of the weights and factors of all items.
pub(crate) struct Ranker<'a> {
    catalog: &'a Catalog,
    factor_table: Table,
    /// Negative infinity for an untrained item, which is never recommended.
    item_weights: Vec<f32>,
    item_factors: Vec<f32>,
}

impl<'a> Ranker<'a> {
    pub(crate) fn new(model: &dyn Model, catalog: &'a Catalog) -> Result<Self> {
        let factor_table = model.id_factors().ok_or_else(|| error!(Invalid, "ranking requires --model mf"))?.clone();
        let item_ids = catalog.items.ids();
        let (mut item_weights, mut item_factors) =
            (vec![0.0; item_ids.len()], vec![0.0; item_ids.len() * factor_table.dim()]);
        model.id_weights().pull_or_zero(item_ids, &mut item_weights)?;
        factor_table.pull_or_zero(item_ids, &mut item_factors)?;
        ensure!(item_factors.iter().all(|factor| factor.is_finite()), NotFinite, "an item's factors are not finite");
        item_weights.iter_mut().filter(|weight| **weight == 0.0).for_each(|weight| *weight = f32::NEG_INFINITY);
        Ok(Self { catalog, factor_table, item_weights, item_factors })
    }

    /// Calls `visit` with the index of each of `user_ids`, and the indexes of its best `top_count` items in descending
    /// order. It excludes the items that the user has in the subsets before `subset`.
    pub(crate) fn rank_items(
        &self,
        user_ids: &[u64],
        subset: Subset,
        top_count: usize,
        mut visit: impl FnMut(usize, &[u32]) -> Result<()>,
    ) -> Result<()> {
        let (item_count, dim) = (self.item_weights.len().max(1), self.factor_table.dim());
        let batch_users = (BATCH_SCORES / item_count).clamp(*BATCH_USER_RANGE.start(), *BATCH_USER_RANGE.end());
        let (mut user_factors, mut scores, mut top_items) = (Vec::new(), Vec::new(), Vec::new());
        for (batch_index, ids) in user_ids.chunks(batch_users).enumerate() {
            user_factors.resize(ids.len() * dim, 0.0);
            self.factor_table.pull_or_zero(ids, &mut user_factors)?;
            scores.clear();
            ids.iter().for_each(|_| scores.extend_from_slice(&self.item_weights));
            Matrix::new(&user_factors, dim)
                .multiply_add(Matrix::new(&self.item_factors, dim).transposed(), &mut scores);
            for (offset, (&id, user_scores)) in ids.iter().zip(scores.chunks_exact_mut(item_count)).enumerate() {
                for row in self.catalog.get_history(id).iter().filter(|row| row.subset < subset) {
                    user_scores[row.item_index as usize] = f32::NEG_INFINITY;
                }
                select_top_items(user_scores, top_count, &mut top_items);
                visit(batch_index * batch_users + offset, &top_items)?;
            }
        }
        Ok(())
    }
}

/// Overwrites `indexes` with those of the `top_count` highest `scores` above negative infinity, in descending order. A
/// tie goes to the lower index. `top_count` must be positive.
fn select_top_items(scores: &[f32], top_count: usize, indexes: &mut Vec<u32>) {
    const CHUNK_SCORES: usize = 32;
    let compare = |a: &u32, b: &u32| scores[*b as usize].total_cmp(&scores[*a as usize]).then(a.cmp(b));
    let mut threshold = f32::NEG_INFINITY;
    indexes.clear();
    for (start, chunk) in (0..).step_by(CHUNK_SCORES).zip(scores.chunks(CHUNK_SCORES)) {
        // Most chunks have no candidate, and this test vectorizes.
        if !chunk.iter().fold(false, |has_candidate, &score| has_candidate | (score > threshold)) {
            continue;
        }
        indexes.extend((start..).zip(chunk).filter(|&(_, &score)| score > threshold).map(|(index, _)| index));
        if indexes.len() / 2 >= top_count {
            threshold = scores[*indexes.select_nth_unstable_by(top_count - 1, compare).1 as usize];
            indexes.truncate(top_count);
        }
    }
    indexes.sort_unstable_by(compare);
    indexes.truncate(top_count);
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn top_items_equal_a_stable_sort() {
        let to_score = |index: u32| if index.is_multiple_of(7) { f32::NEG_INFINITY } else { (index * 37 % 101) as f32 };
        let (scores, mut indexes) = (Vec::from_iter((0..500).map(to_score)), Vec::new());
        let mut expected = Vec::from_iter((0..500).filter(|index| index % 7 != 0));
        expected.sort_by(|&a, &b| to_score(b).total_cmp(&to_score(a)));
        for top_count in [1, 10, 200, 1000] {
            select_top_items(&scores, top_count, &mut indexes);
            assert_eq!(indexes, expected[..top_count.min(expected.len())]);
        }
    }
}
