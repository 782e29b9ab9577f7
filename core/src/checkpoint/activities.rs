//! Converting between the stored form of a lifecycle's last-update steps and counts, and the content that a table pulls
//! and assigns.

use bytemuck::{cast_slice, cast_slice_mut};

use super::header::TableHeader;
use crate::Result;
use crate::table::{Activity, Content};

/// The number of ids whose activities are transferred at a time, on the stack.
pub(super) const BLOCK_LEN: usize = if cfg!(target_pointer_width = "64") { 2048 } else { 8 };

type PullContent<'a> = &'a mut dyn FnMut(Content, &[u64], &mut [f32]) -> Result<()>;
type ReadActivities<'a> = &'a mut dyn FnMut(&mut [u64], &mut [f32]) -> Result<usize>;
type AssignActivities<'a> = &'a mut dyn FnMut(&[u64], &[f32]) -> Result<()>;

/// Fills `rows` with the rows of `ids` in the layout of `header`, from the contents that `pull` reads.
pub(crate) fn pull_stored_rows(
    header: &TableHeader,
    ids: &[u64],
    rows: &mut [f32],
    pull: PullContent<'_>,
) -> Result<()> {
    let (width, record_width) = (header.width(), header.layout.width(Content::Record));
    pull(header.content(), ids, &mut rows[..ids.len() * record_width])?;
    if !header.has_activities() {
        return Ok(());
    }
    for index in (1..ids.len()).rev() {
        rows.copy_within(index * record_width..(index + 1) * record_width, index * width);
    }
    let activities = &mut [Activity::ABSENT; BLOCK_LEN];
    for (ids, rows) in ids.chunks(BLOCK_LEN).zip(rows.chunks_mut(BLOCK_LEN.saturating_mul(width))) {
        pull(Content::Activity, ids, cast_slice_mut(&mut activities[..ids.len()]))?;
        activities.iter().zip(rows.chunks_exact_mut(width)).for_each(|(activity, row)| activity.write_to(row));
    }
    Ok(())
}

/// Fills the start of `counts` with the ids and activities that `read` writes, and returns their number.
pub(crate) fn fill_counts(counts: &mut [[u64; 2]], read: ReadActivities<'_>) -> Result<usize> {
    let (ids, activities) = (&mut [0; BLOCK_LEN][..counts.len().min(BLOCK_LEN)], &mut [0u64; BLOCK_LEN]);
    let id_count = read(ids, cast_slice_mut(activities))?;
    counts.iter_mut().zip(ids[..id_count].iter().zip(activities)).for_each(|(count, (&id, word))| *count = [id, *word]);
    Ok(id_count)
}

/// Calls `assign` with the ids and activities of each block of `counts`.
pub(crate) fn split_counts(counts: &[[u64; 2]], assign: AssignActivities<'_>) -> Result<()> {
    let (ids, activities) = (&mut [0; BLOCK_LEN], &mut [0u64; BLOCK_LEN]);
    counts.chunks(BLOCK_LEN).try_for_each(|counts| {
        counts.iter().enumerate().for_each(|(index, &count)| [ids[index], activities[index]] = count);
        assign(&ids[..counts.len()], cast_slice(&activities[..counts.len()]))
    })
}
