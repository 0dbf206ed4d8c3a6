//! Cluster file systems whose locks are seen by one host only.

use std::fs::{self, File};
use std::io::Write;
use std::path::Path;

use crate::lease::host;
use crate::{Error, Result};

const CLAIM: &str = "host";

/// Two hosts that both believed they had the lock would corrupt the database. So on such a file
/// system the first host claims it, and the others are refused.
pub fn check_locks(folder: &Path) -> Result<()> {
    let claim = folder.join(CLAIM);
    if has_local_locks(folder)
        && let Ok(mut file) = File::create_new(&claim)
    {
        file.write_all(host().as_bytes())
            .map_err(|cause| Error::File { path: claim.clone(), cause })?;
    }
    match fs::read_to_string(&claim) {
        Ok(owner) if owner != host() => Err(Error::OtherHost { host: owner, claim }),
        _ => Ok(()),
    }
}

#[cfg(target_os = "linux")]
fn has_local_locks(folder: &Path) -> bool {
    let mounts = fs::read_to_string("/proc/self/mounts").unwrap_or_default();
    folder.canonicalize().is_ok_and(|folder| is_mounted_with_local_locks(&mounts, &folder))
}

/// macOS has no table of mount options to read, and its network mounts lock across hosts by default.
#[cfg(not(target_os = "linux"))]
fn has_local_locks(_: &Path) -> bool {
    false
}

#[cfg(target_os = "linux")]
fn is_mounted_with_local_locks(mounts: &str, folder: &Path) -> bool {
    const OPTIONS: [&str; 4] = ["localflock", "nolock", "local_lock=all", "local_lock=posix"];
    let mounts = mounts.lines().filter_map(|line| {
        let mut fields = line.split(' ');
        Some((fields.nth(1)?.replace(r"\040", " "), fields.nth(1)?))
    });
    let holder = mounts.filter(|(at, _)| folder.starts_with(at)).max_by_key(|(at, _)| at.len());
    holder.is_some_and(|(_, options)| options.split(',').any(|option| OPTIONS.contains(&option)))
}

#[cfg(all(test, target_os = "linux"))]
mod tests {
    use super::*;

    #[test]
    fn the_nearest_mount_decides() {
        let mounts = "/dev/a / ext4 rw 0 0\n\
            fs:/h /home nfs4 rw,local_lock=none 0 0\n\
            mds:/s /my\\040scratch lustre rw,localflock 0 0\n\
            /dev/b /my\\040scratch/local xfs rw 0 0\n";
        let is_local = |folder: &str| is_mounted_with_local_locks(mounts, folder.as_ref());
        assert!(is_local("/my scratch/me"));
        assert!(!is_local("/home/me") && !is_local("/my scratch/local/me") && !is_local("/my"));
    }
}
