//! `sbatch` options. An agent may use only those whose effect is understood here.

use std::collections::BTreeMap;

use serde::{Deserialize, Serialize};

const WITH_VALUE: &str = "account array begin chdir comment constraint cores-per-socket cpus-per-gpu \
    cpus-per-task dependency distribution error exclude export gpus gpus-per-node gpus-per-task gres \
    hint job-name licenses mem mem-per-cpu mem-per-gpu nodelist nodes ntasks ntasks-per-core \
    ntasks-per-node ntasks-per-socket output partition qos reservation signal threads-per-core time \
    time-min tmp wrap";
const FLAGS: [&str; 3] = ["no-requeue", "parsable", "requeue"];
/// These would send mail in the user's name.
const PROFILE_ONLY: [&str; 2] = ["mail-type", "mail-user"];
/// The supervisor gives these their meaning, inside the sandbox.
const OURS: [&str; 7] = ["chdir", "error", "export", "job-name", "output", "parsable", "wrap"];
const SHORT: &str = "A:account a:array b:begin D:chdir C:constraint c:cpus-per-task d:dependency \
    m:distribution e:error x:exclude G:gpus J:job-name L:licenses w:nodelist N:nodes n:ntasks o:output \
    p:partition q:qos t:time";
const COUNTS: [&str; 5] = ["nodes", "ntasks", "ntasks-per-node", "cpus-per-task", "cpus-per-gpu"];
/// SLURM's own ceiling on an array's indices.
const MAX_INDEX: u32 = 4_000_000;

#[derive(Clone, Copy, PartialEq)]
pub enum Source {
    Agent,
    Profile,
}

/// Long names and their values. A flag's value is empty.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Options(BTreeMap<String, String>);

impl Options {
    /// Reads options up to the first word that is not one, and gives back the rest.
    pub fn parse(mut words: &[String], source: Source) -> Result<(Self, &[String]), String> {
        let mut options = Self::default();
        while let [word, rest @ ..] = words
            && word.starts_with('-')
        {
            words = rest;
            let (name, value) = match word.strip_prefix("--") {
                Some(long) => long.split_once('=').map_or((long, None), |(a, b)| (a, Some(b))),
                None => {
                    let (letter, value) = word[1..].split_at_checked(1).unwrap_or_default();
                    let mut names = SHORT.split_whitespace();
                    let name = names.find_map(|it| it.strip_prefix(letter)?.strip_prefix(':'));
                    (name.unwrap_or_default(), Some(value).filter(|it| !it.is_empty()))
                }
            };
            let takes_value =
                WITH_VALUE.split_whitespace().chain(PROFILE_ONLY).any(|known| known == name);
            let is_allowed = match source {
                Source::Agent => takes_value || FLAGS.contains(&name),
                Source::Profile => !matches!(name, "" | "wrap" | "wait" | "array"),
            };
            if !is_allowed {
                return Err(format!(
                    "the sbatch option `{word}` cannot be used here; leave it out"
                ));
            }
            let value = match (value, words) {
                (None, [value, rest @ ..]) if takes_value => {
                    words = rest;
                    value
                }
                (None, []) if takes_value => return Err(format!("`{word}` needs a value")),
                (value, _) => value.unwrap_or_default(),
            };
            if source == Source::Profile || !PROFILE_ONLY.contains(&name) {
                options.set(name, value);
            }
        }
        Ok((options, words))
    }

    pub fn parse_line(line: &str, source: Source) -> Result<Self, String> {
        let words = shlex::split(line).ok_or("a quote is not closed")?;
        match Self::parse(&words, source)? {
            (options, []) => Ok(options),
            (_, [word, ..]) => Err(format!("`{word}` is not an sbatch option; write --name=value")),
        }
    }

    /// The `#SBATCH` lines before a script's first command.
    pub fn of_script(script: &str) -> Result<Self, String> {
        let is_header = |line: &&str| line.trim().is_empty() || line.trim_start().starts_with('#');
        let mut lines =
            script.lines().take_while(is_header).filter_map(|it| it.strip_prefix("#SBATCH"));
        lines.try_fold(Self::default(), |options, line| {
            Ok(options.overridden_by(Self::parse_line(line, Source::Agent)?))
        })
    }

    pub fn overridden_by(mut self, other: Self) -> Self {
        // A default that contradicts what a job asks for would make sbatch refuse or shrink it.
        for (asked, contradicted) in [
            ("ntasks", "ntasks-per-node"),
            ("ntasks-per-node", "ntasks"),
            ("mem", "mem-per-cpu"),
            ("mem-per-cpu", "mem"),
        ] {
            if other.get(asked).is_some() && self.get(contradicted) == Some("1")
                || other.get(asked).is_some() && asked.starts_with("mem")
            {
                self.take(contradicted);
            }
        }
        self.0.extend(other.0);
        self
    }

    pub fn get(&self, name: &str) -> Option<&str> {
        self.0.get(name).map(String::as_str)
    }

    pub fn set(&mut self, name: &str, value: &str) {
        self.0.insert(name.into(), value.into());
    }

    pub fn take(&mut self, name: &str) -> Option<String> {
        self.0.remove(name)
    }

    /// What `sbatch` itself is given.
    pub fn arguments(&self) -> Vec<String> {
        let theirs = self.0.iter().filter(|(name, _)| !OURS.contains(&name.as_str()));
        let word = |(name, value): (&String, &String)| match value.as_str() {
            "" => format!("--{name}"),
            value => format!("--{name}={value}"),
        };
        theirs.map(word).collect()
    }

    /// Refuses values that the limits could not be worked out from.
    pub fn check(&self) -> Result<(), String> {
        let bad = |name, form| Err(format!("`--{name}={}` must be {form}", self.0[name]));
        if let Some(name) =
            COUNTS.into_iter().find(|it| self.get(it).is_some() && self.count(it).is_none())
        {
            return bad(name, "a whole number above 0");
        }
        if self.get("time").is_some() && self.hours().is_none() {
            return bad("time", "minutes, HH:MM:SS or DAYS-HH:MM:SS");
        }
        if self.get("array").is_some() && self.indices().is_empty() {
            return bad("array", "like 0-15, 1,3,7 or 0-15:2%4");
        }
        match self.0.iter().find(|(name, value)| {
            value.is_empty() && WITH_VALUE.split_whitespace().any(|it| it == *name)
        }) {
            Some((name, _)) => Err(format!("`--{name}` needs a value")),
            None => Ok(()),
        }
    }

    /// The most nodes that it may take, if it says.
    pub fn nodes(&self) -> Option<u32> {
        self.count("nodes")
    }

    /// The most cores that one array task may take.
    pub fn cores(&self) -> f64 {
        let count = |name| f64::from(self.count(name).unwrap_or(1));
        let tasks = count("ntasks").max(count("nodes") * count("ntasks-per-node"));
        let gpus = ["gpus", "gpus-per-node", "gpus-per-task", "gres"]
            .into_iter()
            .filter_map(|name| self.get(name)?.rsplit(':').next()?.parse::<u32>().ok());
        let for_gpus = self.count("cpus-per-gpu").map_or(0.0, |each| {
            f64::from(each) * f64::from(gpus.max().unwrap_or(1)) * count("nodes")
        });
        (tasks * count("cpus-per-task")).max(for_gpus)
    }

    /// The time limit. SLURM reads zero as no limit.
    pub fn hours(&self) -> Option<f64> {
        let time = self.get("time")?;
        let (days, clock) = time.split_once('-').map_or((None, time), |(a, b)| (Some(a), b));
        let number = |text: &str| text.parse::<u32>().ok().map(f64::from);
        let parts: Vec<_> = clock.split(':').map(number).collect::<Option<_>>()?;
        let units: &[f64] = match (days, parts.len()) {
            (None, 1 | 2) => &[60.0, 1.0],
            (_, 1..=3) => &[3600.0, 60.0, 1.0],
            _ => return None,
        };
        let seconds: f64 = parts.iter().zip(units).map(|(part, unit)| part * unit).sum();
        Some(days.map_or(Some(0.0), number)? * 24.0 + seconds / 3600.0).filter(|hours| *hours > 0.0)
    }

    pub fn indices(&self) -> Vec<u32> {
        self.get("array").and_then(indices).unwrap_or_default()
    }

    fn count(&self, name: &str) -> Option<u32> {
        self.get(name)?.rsplit('-').next()?.parse().ok().filter(|count| *count > 0)
    }
}

/// Expands an array's `1,4-8:2%3`.
pub fn indices(text: &str) -> Option<Vec<u32>> {
    let mut all = Vec::new();
    for part in text.split('%').next()?.split(',') {
        let (range, step) = part.split_once(':').unwrap_or((part, "1"));
        let (first, last) = range.split_once('-').unwrap_or((range, range));
        let (first, last): (u32, u32) = (first.parse().ok()?, last.parse().ok()?);
        let step = step.parse().ok().filter(|step| *step > 0)?;
        if last > MAX_INDEX || all.len() > MAX_INDEX as usize {
            return None;
        }
        all.extend((first..=last).step_by(step));
    }
    all.sort_unstable();
    all.dedup();
    Some(all)
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;
    use proptest::test_runner::RngSeed;

    use super::*;

    fn options(line: &str) -> Options {
        Options::parse_line(line, Source::Agent).unwrap()
    }

    #[test]
    fn every_spelling_of_a_time_is_read() {
        let times =
            [("90", 1.5), ("30:00", 0.5), ("2:30:00", 2.5), ("1-2", 26.0), ("1-0:30", 24.5)];
        for (time, hours) in times {
            assert_eq!(options(&format!("-t {time}")).hours(), Some(hours));
        }
        for time in ["0", "UNLIMITED", "1:2:3:4", "-5"] {
            assert!(options(&format!("--time={time}")).check().is_err());
        }
    }

    #[test]
    fn a_job_overrides_the_defaults_that_contradict_it() {
        let defaults = options("--nodes=1 --ntasks=1 --ntasks-per-node=1 --mem=1G");
        let script =
            "#!/bin/sh\n#SBATCH -n4 -c 2 # cores\n\n#SBATCH --mem-per-cpu 2G\nls\n#SBATCH -N9";
        let merged = defaults.overridden_by(Options::of_script(script).unwrap());
        let expected = ["--cpus-per-task=2", "--mem-per-cpu=2G", "--nodes=1", "--ntasks=4"];
        assert_eq!((merged.arguments(), merged.cores()), (expected.map(String::from).into(), 8.0));
    }

    #[test]
    fn an_agent_cannot_use_options_that_act_outside_the_sandbox() {
        for line in
            ["--uid=0", "--export-file=x", "--input /etc/shadow", "--container=x", "-W", "--out=x"]
        {
            assert!(Options::parse_line(line, Source::Agent).is_err(), "{line}");
        }
        assert!(options("-o ~/.bashrc --export=BASH_ENV=x --mail-user a@b").arguments().is_empty());
    }

    proptest! {
        #![proptest_config(ProptestConfig { rng_seed: RngSeed::Fixed(1), ..ProptestConfig::default() })]

        #[test]
        fn what_is_passed_on_parses_to_itself(line in "(( -[Nntacé]| --(time|array|nodes|x)=)[ 0-9:,%-]{0,6}){0,4}") {
            if let Ok(parsed) = Options::parse_line(&line, Source::Agent) && parsed.check().is_ok() {
                let words = parsed.arguments();
                prop_assert_eq!(Options::parse(&words, Source::Agent).unwrap().0, parsed);
            }
        }
    }
}
