//! How a cluster is to be used.

use std::num::NonZeroU32;
use std::path::Path;

use emelex_sandbox::Folder;
use serde::de::Error as _;
use serde::{Deserialize, Deserializer, Serialize};

use crate::slurm::{Options, Source};
use crate::{Error, Result, json};

pub(crate) const DEFAULT_MAX_JOBS: NonZeroU32 = NonZeroU32::new(100).unwrap();

/// An HPC profile. With one, jobs go to SLURM.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
#[non_exhaustive]
pub struct Profile {
    /// The partition for jobs that name none.
    pub slurm_default_partition: String,
    /// `sbatch` options, which a job's own override.
    #[serde(deserialize_with = "options")]
    pub slurm_defaults: String,
    /// Advice for the agent on what to ask for.
    pub slurm_resource_policy: String,
    /// Shell lines that run before each job, such as `module load`.
    #[serde(default, deserialize_with = "lines")]
    pub setup: Vec<String>,
    /// The most jobs, and array tasks, that may be queued or running at once.
    #[serde(default = "default_max_jobs")]
    pub max_jobs: NonZeroU32,
    /// The most core hours that one run may use or reserve.
    #[serde(default = "default_max_core_hours", deserialize_with = "positive")]
    pub max_core_hours: f64,
    /// Whether jobs that cannot enter the sandbox may run outside it.
    #[serde(default)]
    pub allow_unconfined_jobs: bool,
}

impl Profile {
    /// Reads and checks a profile.
    pub fn read(path: &Path) -> Result<Self> {
        let missing = |error| std::io::Error::other(format!("{}: {error}", path.display()));
        let real = path.canonicalize().map_err(missing)?;
        let text = Folder::open(real.parent().unwrap_or(&real))?
            .text(real.file_name().unwrap_or_default())?;
        json::parse(path, &text.unwrap_or_default())
    }

    pub(crate) fn options(&self) -> Result<Options> {
        let mut options = parse_defaults(&self.slurm_defaults).map_err(Error::Refused)?;
        if !self.slurm_default_partition.trim().is_empty() {
            options.set("partition", self.slurm_default_partition.trim());
        }
        Ok(options)
    }
}

fn parse_defaults(text: &str) -> Result<Options, String> {
    let options = Options::parse_line(text, Source::Profile)?;
    options.check()?;
    Ok(options)
}

fn default_max_jobs() -> NonZeroU32 {
    DEFAULT_MAX_JOBS
}

fn default_max_core_hours() -> f64 {
    1000.0
}

fn options<'de, D: Deserializer<'de>>(source: D) -> Result<String, D::Error> {
    let text = String::deserialize(source)?;
    parse_defaults(&text).map(|_| text).map_err(D::Error::custom)
}

fn lines<'de, D: Deserializer<'de>>(source: D) -> Result<Vec<String>, D::Error> {
    #[derive(Deserialize)]
    #[serde(untagged, expecting = "expected a line, or a list of lines")]
    enum Lines {
        One(String),
        Many(Vec<String>),
    }
    Ok(match Lines::deserialize(source)? {
        Lines::One(text) => text.lines().map(Into::into).collect(),
        Lines::Many(lines) => lines,
    })
}

fn positive<'de, D: Deserializer<'de>>(source: D) -> Result<f64, D::Error> {
    let number = f64::deserialize(source)?;
    if number > 0.0 { Ok(number) } else { Err(D::Error::custom("expected a number above 0")) }
}
