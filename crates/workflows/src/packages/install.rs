//! Brings a package in from a folder, a zip file, a repository or a channel.

use std::fs::{self, File, Permissions};
use std::io::{self, Read};
use std::os::unix::fs::{PermissionsExt, symlink};
use std::path::Path;
use std::process::Command;

use walkdir::WalkDir;

use super::{Package, Packages, TREE, check_id};
use crate::site::is_secret;
use crate::{Error, Result, git};

/// Where `packages install ID` looks: one repository for each package.
pub const DEFAULT_CHANNEL: &str = "https://github.com/skilled-scipkg";
const MAX_BYTES: u64 = 8 << 30;
const MAX_ENTRIES: usize = 500_000;
/// Source code and data shrink far less than this.
const MAX_EXPANSION: u64 = 100;
const ALWAYS_ALLOWED_BYTES: u64 = 32 << 20;

impl Packages {
    /// Installs what `source` names: a folder, a zip file, a Git URL, or an id in `channel`, which is
    /// `None` where the network is not to be used.
    pub fn install(
        &self,
        source: &str,
        id: Option<&str>,
        channel: Option<&str>,
        may_replace: bool,
    ) -> Result<Package> {
        let is_address = source.contains("://")
            || source.split_once(':').is_some_and(|(host, _)| host.contains('@'));
        let local = Path::new(source).canonicalize().ok().filter(|path| {
            // A folder that happens to have a package's name is not that package.
            source.contains(['/', '.']) || path.is_file() || path.join("skills").is_dir()
        });
        let name = local
            .as_deref()
            .unwrap_or(Path::new(source))
            .file_name()
            .unwrap_or_default()
            .to_string_lossy();
        let name = name
            .rsplit(':')
            .next()
            .unwrap_or(&name)
            .trim_end_matches(".git")
            .trim_end_matches(".zip")
            .replace(' ', "-");
        let id = check_id(id.unwrap_or(&name))?;
        if !may_replace && self.folder.join(&id).exists() {
            return Err(Error::Package(format!(
                "the package `{id}` is installed already; pass --force to replace it"
            )));
        }
        let staging = self.staging()?;
        let fetched = staging.path().join("fetched");
        let (root, origin, commit) = match &local {
            Some(folder) if folder.is_dir() => (folder.clone(), folder.display().to_string(), None),
            Some(archive) => {
                unzip(archive, &fetched)
                    .map_err(|error| Error::Package(format!("cannot unpack {source}: {error}")))?;
                let entries: Vec<_> = fs::read_dir(&fetched)?
                    .flatten()
                    .map(|it| it.path())
                    .filter(|it| !it.ends_with("__MACOSX"))
                    .collect();
                let root = match &entries[..] {
                    [only] if only.is_dir() && !only.ends_with("skills") => only.clone(),
                    _ => fetched,
                };
                (root, archive.display().to_string(), None)
            }
            None if !is_address && (source.contains('/') || source.ends_with(".zip")) => {
                return Err(Error::Package(format!("there is no file or folder {source}")));
            }
            None => {
                let offline = || {
                    Error::Package(
                        "Emelex is set to stay offline; install from a folder or a zip file".into(),
                    )
                };
                let channel =
                    channel.or(source.starts_with("file://").then_some("")).ok_or_else(offline)?;
                let address = if is_address {
                    source.into()
                } else {
                    format!("{}/{source}", channel.trim_end_matches('/'))
                };
                let commit = clone(&address, &fetched)?;
                (fetched, without_password(&address), Some(commit))
            }
        };
        copy_tree(&root, &staging.path().join(TREE))?;
        self.publish(staging.path(), &id, origin, commit)
    }
}

fn clone(address: &str, target: &Path) -> Result<String> {
    let mut command = Command::new("git");
    command
        .args(["-c", "core.hooksPath=/dev/null", "clone", "--quiet", "--depth=1", "--", address])
        .arg(target);
    git::run(command.env("GIT_TERMINAL_PROMPT", "0"), b"").map_err(|error| {
        let problem = error.to_string().replace(address, &without_password(address));
        Error::Package(format!(
            "cannot fetch {}: {problem}; check the name, or install from a folder or a zip file",
            without_password(address)
        ))
    })?;
    let commit = git::run(
        git::command("git".as_ref()).arg("-C").arg(target).args(["rev-parse", "HEAD"]),
        b"",
    )?;
    Ok(String::from_utf8_lossy(&commit).trim().into())
}

fn without_password(address: &str) -> String {
    let strip = |mut url: emelex_agent::Url| {
        url.set_password(None).and(url.set_username("")).ok().map(|()| url.into())
    };
    address
        .parse()
        .ok()
        .filter(|_| address.starts_with("http"))
        .and_then(strip)
        .unwrap_or(address.into())
}

fn unzip(path: &Path, target: &Path) -> io::Result<()> {
    let file = File::open(path)?;
    let limit =
        file.metadata()?.len().saturating_mul(MAX_EXPANSION).clamp(ALWAYS_ALLOWED_BYTES, MAX_BYTES);
    let (mut archive, mut room) = (zip::ZipArchive::new(file)?, limit);
    if archive.len() > MAX_ENTRIES {
        return Err(io::Error::other(format!("it has more than {MAX_ENTRIES} entries")));
    }
    fs::create_dir(target)?;
    for index in 0..archive.len() {
        let mut entry = archive.by_index(index)?;
        let name = entry
            .enclosed_name()
            .ok_or_else(|| io::Error::other("an entry's path leads out of the archive"))?;
        // With no link among them, no entry can be written through one.
        if !entry.is_file() {
            continue;
        }
        let path = target.join(name);
        fs::create_dir_all(path.parent().unwrap_or(target))?;
        let mut file = File::create(&path)?;
        let written = io::copy(&mut entry.by_ref().take(room + 1), &mut file)?;
        room = room.checked_sub(written).ok_or_else(|| {
            io::Error::other(format!("it expands to more than {} MiB", limit >> 20))
        })?;
        file.set_permissions(Permissions::from_mode(
            0o644 | entry.unix_mode().unwrap_or(0) & 0o111,
        ))?;
    }
    Ok(())
}

/// Copies all but repositories, likely secrets, and links that lead elsewhere.
pub fn copy_tree(source: &Path, target: &Path) -> Result<()> {
    let (source, mut room) = (source.canonicalize()?, MAX_BYTES);
    let relative = |path: &Path| path.strip_prefix(&source).unwrap_or(path).to_owned();
    let is_wanted = |entry: &walkdir::DirEntry| {
        entry.file_name() != ".git"
            && Some(entry.path()) != target.parent()
            && !is_secret(&source, &relative(entry.path()))
    };
    for (count, entry) in WalkDir::new(&source).into_iter().filter_entry(is_wanted).enumerate() {
        let entry = entry.map_err(io::Error::from)?;
        let (path, copy) = (entry.path(), target.join(relative(entry.path())));
        let size = entry.metadata().map_err(io::Error::from)?.len();
        let too_large = || {
            Error::Package(format!(
                "{} has more than 8 GiB or {MAX_ENTRIES} files; leave out its data",
                source.display()
            ))
        };
        room = room.checked_sub(size).filter(|_| count <= MAX_ENTRIES).ok_or_else(too_large)?;
        if entry.file_type().is_dir() {
            fs::create_dir_all(copy)?;
        } else if entry.file_type().is_file() {
            fs::copy(path, &copy)?;
            fs::set_permissions(
                &copy,
                Permissions::from_mode(0o644 | fs::metadata(path)?.permissions().mode() & 0o111),
            )?;
        } else if let Some(real) = path
            .canonicalize()
            .ok()
            .filter(|real| entry.path_is_symlink() && real.starts_with(&source))
        {
            symlink(
                Path::new(&"../".repeat(entry.depth() - 1)).join(".").join(relative(&real)),
                copy,
            )?;
        }
    }
    Ok(())
}

/// Guards against slips where no sandbox does.
pub fn make_read_only(tree: &Path) -> io::Result<()> {
    for entry in
        WalkDir::new(tree).into_iter().flatten().filter(|entry| entry.file_type().is_file())
    {
        fs::set_permissions(
            entry.path(),
            Permissions::from_mode(entry.metadata()?.permissions().mode() & 0o555),
        )?;
    }
    Ok(())
}
