//! Looking up the repeated ids of a call only once. Most ids of a skewed batch are repeats, and copying their rows is
//! cheaper than searching the parts and catching up again.

use crate::Result;

/// The maximum number of ids in one lookup. Their intermediate results are on the stack.
pub(super) const BLOCK_LEN: usize = 256;
/// The table of recent ids stays in the CPU cache.
const MAX_TABLE_LEN: usize = 1 << 13;

/// Fills `rows`, which has `dim` floats for each of `ids`, by calling `look_up` with blocks of ids and their rows. It
/// omits most ids that occurred earlier, and copies their rows.
pub(super) fn look_up_skipping_repeats(
    ids: &[u64],
    dim: usize,
    rows: &mut [f32],
    mut look_up: impl FnMut(&[u64], &mut [f32]) -> Result<()>,
) -> Result<()> {
    if ids.len() <= BLOCK_LEN {
        return look_up(ids, rows);
    }
    // By hash, the position of the last id that was looked up. A collision only causes another lookup.
    let mut recent_positions = vec![0; ids.len().next_power_of_two().min(MAX_TABLE_LEN)];
    let hash_shift = u64::BITS - recent_positions.len().ilog2();
    let (mut new_ids, mut new_positions, mut repeats) = ([0; BLOCK_LEN], [0; BLOCK_LEN], [(0, 0); BLOCK_LEN]);
    for (start, block) in (0..).step_by(BLOCK_LEN).zip(ids.chunks(BLOCK_LEN)) {
        let (mut new_count, mut repeat_count) = (0, 0);
        // This loop has no branch, because repeats are unpredictable.
        for (position, &id) in (start..).zip(block) {
            let recent = &mut recent_positions[(id.wrapping_mul(0x9e37_79b9_7f4a_7c15) >> hash_shift) as usize];
            let is_repeat = (*recent < position) & (ids[*recent] == id);
            (new_ids[new_count], new_positions[new_count], repeats[repeat_count]) = (id, position, (*recent, position));
            *recent = std::hint::select_unpredictable(is_repeat, *recent, position);
            new_count += usize::from(!is_repeat);
            repeat_count += usize::from(is_repeat);
        }
        look_up(&new_ids[..new_count], &mut rows[start * dim..][..new_count * dim])?;
        // The new rows are packed at the start of the block, so the last one moves first.
        let moves = new_positions[..new_count].iter().enumerate().map(|(index, &position)| (start + index, position));
        let moves = moves.rev().take_while(|(source, target)| source != target);
        for (source, target) in moves.chain(repeats[..repeat_count].iter().copied()) {
            rows.copy_within(source * dim..(source + 1) * dim, target * dim);
        }
    }
    Ok(())
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn every_id_gets_its_row_and_most_repeats_are_skipped() {
        for (id_count, modulus) in [(0, 1), (256, 7), (257, 1), (3000, 97), (20_000, 30_011)] {
            let ids = Vec::from_iter((0..id_count).map(|index: u64| index * index % modulus));
            let (mut rows, mut lookup_count) = (vec![f32::NAN; 2 * ids.len()], 0);
            let compute_rows = |ids: &[u64]| Vec::from_iter(ids.iter().flat_map(|&id| [id as f32, -(id as f32)]));
            let look_up = |ids: &[u64], rows: &mut [f32]| {
                lookup_count += ids.len();
                rows.copy_from_slice(&compute_rows(ids));
                Ok(())
            };
            look_up_skipping_repeats(&ids, 2, &mut rows, look_up).unwrap();
            assert_eq!(rows, compute_rows(&ids));
            assert!(id_count != 3000 || lookup_count < 300, "{lookup_count} lookups");
        }
    }
}
