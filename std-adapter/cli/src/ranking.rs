//! Recall and NDCG of the top items of each user, for implicit feedback.

use std::cmp::Reverse;

use embersync::Result;
use serde::Serialize;

use crate::data::{BatchReader, Catalog, Dataset, Rows, Subset};
use crate::model::{Model, Ranker};

/// The number of items that are recommended to each user.
const TOP_COUNT: usize = 10;
/// Every item is scored for each user, so only this many users are evaluated on validation rows and on test rows.
const MAX_VALIDATION_USERS: usize = 2_000;
const MAX_TEST_USERS: usize = 20_000;
const BATCH_ROWS: usize = 1 << 14;

/// Means over users. The field names are keys in the output of `--json`.
#[derive(Clone, Copy, Debug, Default, PartialEq, Serialize)]
pub(crate) struct RankingMetrics {
    pub(crate) recall_at_10: f64,
    pub(crate) ndcg_at_10: f64,
}

impl RankingMetrics {
    /// Adds the metrics of one user times `weight`. `hits` says whether each recommended item is one of the user's
    /// `relevant_count` held-out items.
    fn add_user(&mut self, hits: impl Iterator<Item = bool>, relevant_count: usize, weight: f64) {
        let compute_gain = |position: usize| libm::log2(position as f64 + 2.0).recip();
        let ideal_gain: f64 = (0..relevant_count.min(TOP_COUNT)).map(compute_gain).sum();
        for (position, _) in hits.enumerate().filter(|&(_, is_hit)| is_hit) {
            self.recall_at_10 += weight / relevant_count as f64;
            self.ndcg_at_10 += weight * compute_gain(position) / ideal_gain;
        }
    }
}

/// The held-out items of each evaluated user, without those that the user already has.
pub(crate) struct HeldOutItems<'a> {
    catalog: &'a Catalog,
    subset: Subset,
    /// Distinct pairs of a user id and an item id, sorted.
    pairs: Vec<[u64; 2]>,
    user_ids: Vec<u64>,
    /// The number of rows in the subset.
    pub(crate) row_count: u64,
}

impl<'a> HeldOutItems<'a> {
    /// Reads `subset` of `data`, and passes each batch to `inspect_batch`. `catalog` is that of the training files.
    pub(crate) fn read(
        catalog: &'a Catalog,
        (data, subset): (&Dataset, Subset),
        mut inspect_batch: impl FnMut(&Rows),
    ) -> Result<Self> {
        let (mut reader, mut batch) = (BatchReader::sequential(data, subset, BATCH_ROWS), Rows::default());
        let mut pairs = Vec::new();
        for _ in 0..reader.step_count() {
            reader.fill_batch(&mut batch)?;
            inspect_batch(&batch);
            pairs.extend_from_slice(batch.ids.as_chunks().0);
        }
        let row_count = pairs.len() as u64;
        pairs.sort_unstable();
        pairs.dedup();
        pairs.retain(|&[user_id, item_id]| {
            catalog.items.find_index(item_id).is_none_or(|index| !has_item(catalog, user_id, index, subset))
        });
        // Ids are hashes, so the lowest ones are a random sample.
        let max_users = if subset == Subset::Test { MAX_TEST_USERS } else { MAX_VALIDATION_USERS };
        let user_ids = pairs.chunk_by(|a, b| a[0] == b[0]).map(|pairs| pairs[0][0]).take(max_users).collect();
        Ok(Self { catalog, subset, pairs, user_ids, row_count })
    }

    pub(crate) fn user_count(&self) -> usize {
        self.user_ids.len()
    }

    /// Evaluates the recommendations of `model`.
    pub(crate) fn evaluate_model(&self, model: &dyn Model) -> Result<RankingMetrics> {
        let mut metrics = RankingMetrics::default();
        Ranker::new(model, self.catalog)?.rank_items(&self.user_ids, self.subset, TOP_COUNT, |user_index, items| {
            self.add_user(&mut metrics, self.user_ids[user_index], items.iter().map(|&item| item as usize));
            Ok(())
        })?;
        Ok(metrics)
    }

    /// Evaluates recommending the items with the most rows outside this subset.
    pub(crate) fn evaluate_popularity(&self) -> RankingMetrics {
        let [_, item_counts] = self.catalog.count_rows_before(self.subset);
        let mut popular_items = Vec::from_iter((0..item_counts.len()).filter(|&index| item_counts[index] > 0));
        popular_items.sort_by_key(|&index| Reverse(item_counts[index]));
        let mut metrics = RankingMetrics::default();
        for &user_id in &self.user_ids {
            let items =
                popular_items.iter().copied().filter(|&index| !has_item(self.catalog, user_id, index, self.subset));
            self.add_user(&mut metrics, user_id, items.take(TOP_COUNT));
        }
        metrics
    }

    /// Adds to `metrics` the recommendation of the items with `item_indexes` to `user_id`.
    fn add_user(&self, metrics: &mut RankingMetrics, user_id: u64, item_indexes: impl Iterator<Item = usize>) {
        let later_pairs = &self.pairs[self.pairs.partition_point(|pair| pair[0] < user_id)..];
        let relevant = &later_pairs[..later_pairs.partition_point(|pair| pair[0] == user_id)];
        let hits =
            item_indexes.map(|index| relevant.binary_search(&[user_id, self.catalog.items.ids()[index]]).is_ok());
        metrics.add_user(hits, relevant.len(), (self.user_ids.len() as f64).recip());
    }
}

/// Returns whether `user_id` has the item with `item_index` in a subset before `subset`.
fn has_item(catalog: &Catalog, user_id: u64, item_index: usize, subset: Subset) -> bool {
    let history = catalog.get_history(user_id);
    let first_row = history.get(history.partition_point(|row| (row.item_index as usize) < item_index));
    first_row.is_some_and(|row| row.item_index as usize == item_index && row.subset < subset)
}
