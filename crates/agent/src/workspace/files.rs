//! Reading and writing places, without following a link.

use std::ffi::OsStr;
use std::fs::File;
use std::io::{self, Read, Write};
use std::os::fd::OwnedFd;
use std::os::unix::fs::{MetadataExt, fchown};
use std::path::Path;

use rustix::fs::{AtFlags, Mode, OFlags, mkdirat, openat, renameat, statat, unlinkat};
use rustix::io::Errno;

use super::{Place, Workspace};

const MAX_FILE_BYTES: u64 = 64 << 20;
const NO_LINK: OFlags = OFlags::NOFOLLOW.union(OFlags::CLOEXEC);
/// Passing through a folder must not need the right to list it.
#[cfg(target_os = "linux")]
const FOLDER: OFlags = NO_LINK.union(OFlags::DIRECTORY).union(OFlags::PATH);
#[cfg(not(target_os = "linux"))]
const FOLDER: OFlags = NO_LINK.union(OFlags::DIRECTORY);

impl Workspace {
    /// Opens a file or a folder. A pipe does not make it wait.
    pub(crate) fn open_place(&self, place: &Place) -> io::Result<File> {
        let (folder, name) = self.parent(place, false)?;
        let flags = NO_LINK | OFlags::NONBLOCK | OFlags::NOCTTY;
        Ok(openat(folder, name, flags, Mode::empty())?.into())
    }

    /// Whether something, if only a link, is really at a place.
    pub(crate) fn holds(&self, place: &Place) -> bool {
        self.parent(place, false)
            .is_ok_and(|(folder, name)| statat(folder, name, AtFlags::SYMLINK_NOFOLLOW).is_ok())
    }

    pub(crate) fn open_file(&self, place: &Place) -> io::Result<File> {
        let file = self.open_place(place)?;
        match file.metadata()? {
            found if found.is_file() => Ok(file),
            found if found.is_dir() => Err(io::ErrorKind::IsADirectory.into()),
            _ => Err(io::Error::other("it is not a plain file")),
        }
    }

    pub(crate) fn read(&self, place: &Place) -> io::Result<Vec<u8>> {
        let file = self.open_file(place)?;
        let size = file.metadata()?.len();
        if size > MAX_FILE_BYTES {
            return Err(io::ErrorKind::FileTooLarge.into());
        }
        let mut bytes = Vec::with_capacity(size as usize);
        file.take(2 * MAX_FILE_BYTES).read_to_end(&mut bytes)?;
        Ok(bytes)
    }

    pub(crate) fn read_if_present(&self, place: &Place) -> io::Result<Option<Vec<u8>>> {
        match self.read(place) {
            Err(error) if error.kind() == io::ErrorKind::NotFound => Ok(None),
            outcome => outcome.map(Some),
        }
    }

    /// Replaces a file in one step, keeping its mode and, where that is allowed, its owner.
    pub(super) fn write(&self, place: &Place, bytes: &[u8]) -> io::Result<()> {
        let old = self.open_file(place).and_then(|old| old.metadata()).ok();
        if old.as_ref().is_some_and(|old| old.permissions().readonly()) {
            return Err(io::Error::other("it is read-only"));
        }
        let (folder, name) = self.parent(place, true)?;
        let temporary = format!(".emelex-{:016x}", fastrand::u64(..));
        let flags = NO_LINK | OFlags::WRONLY | OFlags::CREATE | OFlags::EXCL;
        let mode = Mode::from_raw_mode(if old.is_some() { 0o600 } else { 0o666 });
        let mut file = File::from(openat(&folder, &temporary, flags, mode)?);
        let mut fill = || {
            file.write_all(bytes)?;
            if let Some(old) = &old {
                let _ = fchown(&file, Some(old.uid()), Some(old.gid()));
                file.set_permissions(old.permissions())?;
            }
            file.sync_all()?;
            Ok(renameat(&folder, &temporary, &folder, name)?)
        };
        fill().inspect_err(|_| {
            let _ = unlinkat(&folder, &temporary, AtFlags::empty());
        })
    }

    pub(super) fn remove(&self, place: &Place) -> io::Result<()> {
        let (folder, name) = self.parent(place, false)?;
        Ok(unlinkat(folder, name, AtFlags::empty())?)
    }

    /// The folder that holds a place, and the place's name in it.
    fn parent<'a>(&self, place: &'a Place, creates: bool) -> io::Result<(OwnedFd, &'a OsStr)> {
        let (mut folder, path): (OwnedFd, _) = match place.path.strip_prefix(&self.path) {
            Ok(inside) => (self.root.try_clone()?.into(), inside),
            Err(_) => {
                (File::open("/")?.into(), place.path.strip_prefix("/").unwrap_or(&place.path))
            }
        };
        for name in path.parent().unwrap_or(Path::new("")) {
            folder = match openat(&folder, name, FOLDER, Mode::empty()) {
                Err(Errno::NOENT) if creates => {
                    mkdirat(&folder, name, Mode::from_raw_mode(0o777))?;
                    openat(&folder, name, FOLDER, Mode::empty())?
                }
                opened => opened?,
            };
        }
        Ok((folder, path.file_name().unwrap_or(".".as_ref())))
    }
}
