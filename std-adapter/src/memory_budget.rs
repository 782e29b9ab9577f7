//! The default memory budget of a process's shards.

use std::fs;
use std::path::Path;

/// Returns three quarters of the lowest limit among this process's control groups and the host's memory. The rest is
/// for links and for the remainder of the process. Returns `usize::MAX` on systems that report no limit.
pub(crate) fn compute_default_budget() -> usize {
    read_memory_limit(Path::new("/")).map_or(usize::MAX, |bytes| usize::try_from(bytes / 4 * 3).unwrap_or(usize::MAX))
}

/// Counts the `HOST:PORT` `addresses` that are on this host: those with the host of `local_address`, and those whose
/// host resolves to one of this host's interfaces.
#[cfg(any(feature = "tcp", feature = "shm"))]
pub(crate) fn count_local_addresses<'a>(local_address: &'a str, addresses: impl Iterator<Item = &'a str>) -> usize {
    let parse_host = |address: &'a str| address.rsplit_once(':').map_or(address, |(host, _)| host);
    let mut is_local_by_host = std::collections::HashMap::from([(parse_host(local_address), true)]);
    // Only a local address can be bound. The socket is closed at once, and sends nothing.
    let is_local = |host: &&str| std::net::UdpSocket::bind(format!("{host}:0")).is_ok();
    addresses.filter(|address| *is_local_by_host.entry(parse_host(address)).or_insert_with_key(is_local)).count()
}

/// Returns the lowest memory limit in the `proc` and `sys` directories under `root`.
fn read_memory_limit(root: &Path) -> Option<u64> {
    let read_file = |path: &Path| fs::read_to_string(root.join(path)).ok();
    let host_memory = read_file(Path::new("proc/meminfo")).and_then(|text| {
        let kibibytes = text.lines().find_map(|line| line.strip_prefix("MemTotal:"))?.split_whitespace().next()?;
        kibibytes.parse::<u64>().ok()?.checked_mul(1024)
    });
    let cgroups = read_file(Path::new("proc/self/cgroup")).unwrap_or_default();
    let limit_paths = cgroups.lines().filter_map(parse_memory_cgroup).flat_map(|(mount, cgroup, file_names)| {
        // The limits of ancestors apply too.
        let directories = cgroup.ancestors().map(move |ancestor| Path::new(mount).join(ancestor));
        directories.flat_map(move |directory| file_names.iter().map(move |name| directory.join(name)))
    });
    // An unset limit reads as `max` in version 2, and as a very large number in version 1.
    limit_paths.filter_map(|path| read_file(&path)?.trim().parse().ok()).chain(host_memory).min()
}

/// Returns the mount point, path and limit files for a `line` of `/proc/self/cgroup`, if that group controls memory.
fn parse_memory_cgroup(line: &str) -> Option<(&'static str, &Path, &'static [&'static str])> {
    let (controllers, cgroup) = line.split_once(':')?.1.split_once(":/")?;
    match controllers {
        // The kernel throttles a process above `memory.high`.
        "" => Some(("sys/fs/cgroup", Path::new(cgroup), &["memory.max", "memory.high"])),
        "memory" => Some(("sys/fs/cgroup/memory", Path::new(cgroup), &["memory.limit_in_bytes"])),
        _ => None,
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_lowest_limit_applies() {
        let root = tempfile::tempdir().unwrap();
        let write_and_read_limit = |path: &str, text: &str| {
            let path = root.path().join(path);
            fs::create_dir_all(path.parent().unwrap()).unwrap();
            fs::write(path, text).unwrap();
            read_memory_limit(root.path())
        };
        assert_eq!(write_and_read_limit("proc/self/cgroup", "4:memory:/old\n0::/slice/job\n"), None);
        assert_eq!(write_and_read_limit("proc/meminfo", "MemTotal:     8 kB\nMemFree: 1 kB\n"), Some(8192));
        assert_eq!(write_and_read_limit("sys/fs/cgroup/slice/job/memory.max", "max\n"), Some(8192));
        assert_eq!(write_and_read_limit("sys/fs/cgroup/slice/memory.max", "5000\n"), Some(5000));
        assert_eq!(write_and_read_limit("sys/fs/cgroup/slice/job/memory.high", "4000\n"), Some(4000));
        assert_eq!(write_and_read_limit("sys/fs/cgroup/memory/old/memory.limit_in_bytes", "3000\n"), Some(3000));
    }

    #[cfg(all(target_os = "linux", any(feature = "tcp", feature = "shm")))]
    #[test]
    fn different_addresses_of_this_host_share_its_memory() {
        // 198.51.100.0/24 is reserved for documentation, so no interface has it.
        let addresses = ["127.0.0.1:1", "127.0.0.2:2", "localhost:3", "198.51.100.1:4", "198.51.100.2:5"];
        assert_eq!(count_local_addresses(addresses[0], addresses.into_iter()), 3);
        // An advertised address need not be that of an interface.
        assert_eq!(count_local_addresses(addresses[3], addresses.into_iter()), 4);
    }
}
