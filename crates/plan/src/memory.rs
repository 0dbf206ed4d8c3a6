//! How much main memory is left.

use std::fs::read_to_string;
use std::path::Path;

/// The bytes of main memory that this process could still take, within its control groups' limits.
pub fn available_memory() -> u64 {
    let mut system = sysinfo::System::new();
    system.refresh_memory();
    // A batch scheduler limits the job's own group, which `sysinfo` does not look at.
    let membership = read_to_string("/proc/self/cgroup").unwrap_or_default();
    system.available_memory().min(group_headroom(Path::new("/sys/fs/cgroup"), &membership))
}

/// The least headroom among the process's groups and their parents, in either version of the interface.
fn group_headroom(root: &Path, membership: &str) -> u64 {
    let mut least = u64::MAX;
    for line in membership.lines() {
        let (mount, group, files) = match line.splitn(3, ':').collect::<Vec<_>>()[..] {
            [_, "", group] => (root.to_owned(), group, ["memory.max", "anon"]),
            [_, "memory", group] => {
                (root.join("memory"), group, ["memory.limit_in_bytes", "total_rss"])
            }
            _ => continue,
        };
        let groups = Path::new(group.trim_start_matches('/')).ancestors();
        least =
            groups.filter_map(|group| headroom(&mount.join(group), files)).fold(least, u64::min);
    }
    least
}

/// Cached files do not count as used, since the kernel gives them up on demand.
fn headroom(group: &Path, [limit_file, used_key]: [&str; 2]) -> Option<u64> {
    let limit: u64 = read_to_string(group.join(limit_file)).ok()?.trim().parse().ok()?;
    let statistics = read_to_string(group.join("memory.stat")).ok()?;
    let used = statistics
        .lines()
        .find_map(|line| line.strip_prefix(used_key)?.strip_prefix(' ')?.parse().ok())?;
    Some(limit.saturating_sub(used))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_tightest_enclosing_group_sets_the_headroom() {
        let root = tempfile::tempdir().unwrap();
        for (group, file, limit, statistics) in [
            ("job", "memory.max", "1000\n", "anon_thp 5\nanon 300\nfile 600\n"),
            ("job/step", "memory.max", "max\n", "anon 100\n"),
            ("memory/old", "memory.limit_in_bytes", "500\n", "total_rss_huge 1\ntotal_rss 50\n"),
        ] {
            let group = root.path().join(group);
            std::fs::create_dir_all(&group).unwrap();
            std::fs::write(group.join(file), limit).unwrap();
            std::fs::write(group.join("memory.stat"), statistics).unwrap();
        }
        assert_eq!(group_headroom(root.path(), "0::/job/step\n"), 700);
        assert_eq!(group_headroom(root.path(), "5:cpu:/job\n4:memory:/old\n"), 450);
        assert_eq!(group_headroom(root.path(), "0::/\n"), u64::MAX);
    }
}
