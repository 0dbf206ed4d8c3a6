//! Files in a folder that someone else may write to.

use std::io::{self, Read, Seek, SeekFrom, Write};
use std::path::{Path, PathBuf};
use std::sync::Arc;

use cap_std::fs::{Dir, OpenOptions, OpenOptionsExt};
use rustix::fs::OFlags;

/// Far above any script, plan or memory file.
const MAX_READ_BYTES: u64 = 32 << 20;
const PLAIN_ONLY: i32 = OFlags::NOFOLLOW.union(OFlags::NONBLOCK).bits().cast_signed();

/// An open folder. No path or link leads out of it, and only plain files are read.
#[derive(Clone, Debug)]
pub struct Folder {
    dir: Arc<Dir>,
    path: PathBuf,
}

impl Folder {
    /// Opens a folder that exists.
    pub fn open(path: &Path) -> io::Result<Self> {
        let dir = Dir::open_ambient_dir(path, cap_std::ambient_authority()).map_err(at(path))?;
        Ok(Self { dir: Arc::new(dir), path: path.canonicalize().map_err(at(path))? })
    }

    /// Opens a folder, made for its owner alone if it is missing.
    pub fn create(path: &Path) -> io::Result<Self> {
        use std::os::unix::fs::DirBuilderExt;
        std::fs::DirBuilder::new().recursive(true).mode(0o700).create(path).map_err(at(path))?;
        Self::open(path)
    }

    /// Where the folder is.
    pub fn path(&self) -> &Path {
        &self.path
    }

    /// The folder, for the operations that this type does not wrap.
    pub fn dir(&self) -> &Dir {
        &self.dir
    }

    /// Opens a plain file. A link might lead to a hidden file, and a pipe might block for ever.
    pub fn file(&self, name: impl AsRef<Path>) -> io::Result<std::fs::File> {
        let open = || {
            let file = self
                .dir
                .open_with(&name, OpenOptions::new().read(true).custom_flags(PLAIN_ONLY))?;
            if !file.metadata()?.is_file() {
                return Err(io::Error::other("it is not a plain file"));
            }
            Ok(file.into_std())
        };
        open().map_err(at(&self.path.join(&name)))
    }

    /// A whole file.
    pub fn read(&self, name: impl AsRef<Path>) -> io::Result<Vec<u8>> {
        let mut bytes = Vec::new();
        self.file(&name)?.take(MAX_READ_BYTES + 1).read_to_end(&mut bytes)?;
        if bytes.len() as u64 > MAX_READ_BYTES {
            return Err(at(&self.path.join(name))(io::Error::other("it is larger than 32 MiB")));
        }
        Ok(bytes)
    }

    /// A whole file as text, or nothing if it is missing.
    pub fn text(&self, name: impl AsRef<Path>) -> io::Result<Option<String>> {
        match self.read(&name).map(String::from_utf8) {
            Ok(Ok(text)) => Ok(Some(text)),
            Ok(Err(_)) => {
                let problem = io::Error::other("it is not UTF-8 text; save it as UTF-8");
                Err(at(&self.path.join(name))(problem))
            }
            Err(error) if error.kind() == io::ErrorKind::NotFound => Ok(None),
            Err(error) => Err(error),
        }
    }

    /// The last lines of a file, of at most `bytes` in all. A file that cannot be read has none.
    pub fn tail(&self, name: impl AsRef<Path>, lines: usize, bytes: u64) -> String {
        let mut end = Vec::new();
        if let Ok(mut file) = self.file(name) {
            let length = file.metadata().map_or(0, |it| it.len());
            let _ = file.seek(SeekFrom::Start(length.saturating_sub(bytes)));
            let _ = file.take(bytes).read_to_end(&mut end);
        }
        let end = String::from_utf8_lossy(&end);
        let all: Vec<_> = end.trim_end().lines().collect();
        all[all.len().saturating_sub(lines)..].join("\n")
    }

    /// Replaces a file in one step that survives a power cut, making the folders above it.
    pub fn write(&self, name: impl AsRef<Path>, bytes: impl AsRef<[u8]>) -> io::Result<()> {
        self.replace(name.as_ref(), bytes.as_ref(), 0o666)
    }

    /// Like [`Self::write`], for a file that can be run.
    pub fn write_script(&self, name: impl AsRef<Path>, bytes: impl AsRef<[u8]>) -> io::Result<()> {
        self.replace(name.as_ref(), bytes.as_ref(), 0o777)
    }

    /// Adds to the end of a file, making it and the folders above it.
    pub fn append(&self, name: impl AsRef<Path>, text: &str) -> io::Result<()> {
        let (name, mut options) = (Path::new(".").join(name), OpenOptions::new());
        options.append(true).create(true).custom_flags(PLAIN_ONLY);
        let append = || {
            self.dir.create_dir_all(name.parent().unwrap_or(&name))?;
            self.dir.open_with(&name, &options)?.write_all(text.as_bytes())
        };
        append().map_err(at(&self.path.join(&name)))
    }

    /// The names in a folder beneath this one, in order. A missing folder has none.
    pub fn names(&self, folder: impl AsRef<Path>) -> Vec<String> {
        let entries = self.dir.read_dir(folder).into_iter().flatten().flatten();
        let mut names: Vec<_> =
            entries.filter_map(|it| it.file_name().into_string().ok()).collect();
        names.sort();
        names
    }

    fn replace(&self, name: &Path, bytes: &[u8], mode: u32) -> io::Result<()> {
        let parent = Path::new(".").join(name.parent().unwrap_or(name));
        let draft = parent.join(format!(".emelex-{:016x}", fastrand::u64(..)));
        let write = || {
            self.dir.create_dir_all(&parent)?;
            let mut options = OpenOptions::new();
            let mut file =
                self.dir.open_with(&draft, options.write(true).create_new(true).mode(mode))?;
            if let Some(old) = self.dir.symlink_metadata(name).ok().filter(|it| it.is_file())
                && mode & 0o100 == 0
            {
                file.set_permissions(old.permissions())?;
            }
            file.write_all(bytes)?;
            file.sync_all()?;
            self.dir.rename(&draft, &self.dir, name)?;
            // Some network file systems cannot sync a folder, and need not.
            let _ = self.dir.open(&parent).and_then(|folder| folder.sync_all());
            Ok(())
        };
        write()
            .inspect_err(|_| drop(self.dir.remove_file(&draft)))
            .map_err(at(&self.path.join(name)))
    }
}

fn at(path: &Path) -> impl FnOnce(io::Error) -> io::Error {
    move |error| io::Error::new(error.kind(), format!("{}: {error}", path.display()))
}
