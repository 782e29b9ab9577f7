//! Pools a variable number of ids per row into the fixed number of fields that a dense layer requires.
//!
//! A row of delimited text has one id per field, so its embeddings need no pooling. A row in a sparse format has any
//! number of ids, and their embeddings are weighted by their values and summed into fields.

use crate::data::Rows;

/// The maximum number of fields that ids are pooled into.
pub(super) const MAX_POOLED_FIELDS: usize = 64;

/// Returns whether the ids of `rows` must be pooled to yield `field_count` embeddings per row.
pub(super) fn needs_pooling(rows: &Rows, field_count: usize) -> bool {
    !rows.values.is_empty() || rows.ids.len() != rows.len() * field_count
}

/// Yields the value of each id in `rows`, and the index of its field among the fields of all rows.
fn iter_field_indexes(rows: &Rows, field_count: usize) -> impl Iterator<Item = (f32, usize)> {
    (0..rows.len()).flat_map(move |row| {
        rows.get_id_range(row).map(move |index| {
            let field = rows.fields.get(index).map_or(rows.ids[index], |&field| field.into());
            (rows.get_value(index), row * field_count + (field % field_count as u64) as usize)
        })
    })
}

/// Overwrites `field_embeddings` with the sums of `id_embeddings`, weighted by the values of the ids.
pub(super) fn pool_embeddings(
    rows: &Rows,
    (field_count, dim): (usize, usize),
    id_embeddings: &[f32],
    field_embeddings: &mut [f32],
) {
    field_embeddings.fill(0.0);
    for ((value, index), embedding) in iter_field_indexes(rows, field_count).zip(id_embeddings.chunks_exact(dim)) {
        let sums = &mut field_embeddings[index * dim..][..dim];
        sums.iter_mut().zip(embedding).for_each(|(sum, weight)| *sum += value * weight);
    }
}

/// The backward pass of [`pool_embeddings`]: computes `id_gradients` from `field_gradients`.
pub(super) fn unpool_gradients(
    rows: &Rows,
    (field_count, dim): (usize, usize),
    field_gradients: &[f32],
    id_gradients: &mut [f32],
) {
    for ((value, index), gradient) in iter_field_indexes(rows, field_count).zip(id_gradients.chunks_exact_mut(dim)) {
        gradient.iter_mut().zip(&field_gradients[index * dim..]).for_each(|(output, input)| *output = value * input);
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn ids_are_pooled_by_field_or_by_id_modulo_the_field_count() {
        let (ids, values) = (vec![4, 7, 6], vec![1.0, 2.0, -1.0]);
        let libsvm_rows = Rows { labels: vec![0.0; 2], offsets: vec![0, 0, 3], ids, values, fields: Vec::new() };
        let libffm_rows = Rows { fields: vec![1, 3, 0], ..libsvm_rows.clone() };
        for (rows, expected_embeddings, expected_gradients) in [
            (libsvm_rows, [0.0, 0.0, -99.0, 20.0], [3.0, 8.0, -3.0]),
            (libffm_rows, [0.0, 0.0, -100.0, 21.0], [4.0, 8.0, -3.0]),
        ] {
            let (mut field_embeddings, mut id_buffer) = ([9.0; 4], [1.0, 10.0, 100.0]);
            assert!(needs_pooling(&rows, 2));
            pool_embeddings(&rows, (2, 1), &id_buffer, &mut field_embeddings);
            unpool_gradients(&rows, (2, 1), &[1.0, 2.0, 3.0, 4.0], &mut id_buffer);
            assert_eq!((field_embeddings, id_buffer), (expected_embeddings, expected_gradients));
        }
    }
}
