//! Lookup of a group by its key.

use super::{check_rank, check_size};
use crate::debug::impl_debug;
use crate::memory::{Buffer, Memory};
use crate::{Name, Result, ensure};

/// The groups in use, each behind a handle `G` such as a reference or an `Arc`.
///
/// A rank's n-th registration under a key joins the same group as the other ranks' n-th. A member can therefore drop
/// its group and register again while others still hold the old one, and a member that registers late still detects
/// that another has left.
pub struct Registry<'m, G> {
    /// Oldest first.
    groups: Buffer<'m, Entry<G>>,
    /// The registrations in those groups, in no order.
    members: Buffer<'m, Member>,
    next_id: u64,
}

impl_debug!([G] Registry<'_, G> {});

struct Entry<G> {
    id: u64,
    key: Name,
    size: usize,
    group: G,
}

struct Member {
    group_id: u64,
    rank: usize,
    is_active: bool,
}

impl<'m, G: Clone> Registry<'m, G> {
    /// Creates a registry in `memory` for `max_groups` groups with `max_members` members in total.
    ///
    /// # Errors
    /// `Full` if `memory` is too small.
    pub fn new(memory: &mut Memory<'m>, max_groups: usize, max_members: usize) -> Result<Self> {
        Ok(Self { groups: memory.buffer(max_groups)?, members: memory.buffer(max_members)?, next_id: 0 })
    }

    /// Registers `rank` in the group `key` of `size` members. The first registration calls `create_group`.
    ///
    /// # Errors
    /// `Invalid` if an argument is out of range or `rank` is already registered, `Mismatch` if the group has another
    /// size, and `Full` if the registry is at its limit.
    pub fn register(
        &mut self,
        key: &str,
        size: usize,
        rank: usize,
        create_group: impl FnOnce() -> Result<G>,
    ) -> Result<G> {
        let name = Name::new(key)?;
        check_size(key, size)?;
        check_rank(key, rank, size)?;
        ensure!(
            self.find_registration(key, rank).is_none(),
            Invalid("the rank is registered already"),
            "group '{key}': rank {rank} is registered already"
        );
        // A group without active members does not prevent reuse of its key with another size.
        while let Some(index) = self.groups.iter().position(|entry| {
            entry.key == name && entry.size != size && self.iter_members(entry).all(|member| !member.is_active)
        }) {
            self.remove_group(index);
        }
        self.members.reserve(self.members.len() + 1)?;
        let has_free_rank = |entry: &Entry<G>| self.iter_members(entry).all(|member| member.rank != rank);
        let index = match self.groups.iter().position(|entry| entry.key == name && has_free_rank(entry)) {
            Some(index) => index,
            None => {
                self.groups.push(Entry { id: self.next_id, key: name, size, group: create_group()? })?;
                self.next_id += 1;
                self.groups.len() - 1
            }
        };
        let entry = &self.groups[index];
        ensure!(
            entry.size == size,
            Mismatch("the group is registered with another size"),
            "group '{key}' is registered with size {}, not {size}",
            entry.size
        );
        self.members.push(Member { group_id: entry.id, rank, is_active: true })?;
        Ok(entry.group.clone())
    }

    /// Unregisters `rank` from the group `key`. The group is removed once every rank has registered and unregistered.
    pub fn release(&mut self, key: &str, rank: usize) {
        let Some((group, member)) = self.find_registration(key, rank) else { return };
        self.members[member].is_active = false;
        let entry = &self.groups[group];
        if self.iter_members(entry).filter(|member| !member.is_active).count() == entry.size {
            self.remove_group(group);
        }
    }

    /// The groups that have not been removed.
    pub fn groups(&self) -> impl Iterator<Item = &G> {
        self.groups.iter().map(|entry| &entry.group)
    }

    /// Returns the indexes of the group and of the active registration of `rank` under `key`.
    fn find_registration(&self, key: &str, rank: usize) -> Option<(usize, usize)> {
        self.groups.iter().enumerate().filter(|(_, entry)| *entry.key == *key).find_map(|(index, entry)| {
            let is_match = |member: &Member| member.group_id == entry.id && member.rank == rank && member.is_active;
            Some((index, self.members.iter().position(is_match)?))
        })
    }

    fn iter_members(&self, entry: &Entry<G>) -> impl Iterator<Item = &Member> {
        self.members.iter().filter(|member| member.group_id == entry.id)
    }

    fn remove_group(&mut self, index: usize) {
        let id = self.groups[index].id;
        self.groups[index..].rotate_left(1);
        self.groups.pop();
        self.members.sort_unstable_by_key(|member| member.group_id == id);
        let retained_count = self.members.partition_point(|member| member.group_id != id);
        self.members.truncate(retained_count);
    }
}
