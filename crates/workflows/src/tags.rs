//! The tags with which an agent ends a turn.

use std::time::Duration;

/// A week. A longer pause is a slip.
const LONGEST_WAIT_SECONDS: f64 = 604_800.0;

#[derive(Debug, Default, PartialEq)]
pub struct Tags {
    pub is_done: bool,
    pub is_blocked: bool,
    pub pids: Vec<u32>,
    pub slurm_jobs: Vec<(u64, Option<u32>)>,
    pub wait: Option<Duration>,
    /// The answer without its tags.
    pub text: String,
}

impl Tags {
    /// A tag counts only alone on a line, outside code fences.
    pub fn of(answer: &str) -> Self {
        let mut tags = Self::default();
        for (line, is_code) in lines(answer) {
            if is_code || tags.read(line.trim()).is_none() {
                tags.text.extend([line, "\n"]);
            }
        }
        tags.text = tags.text.trim().into();
        tags
    }

    fn read(&mut self, line: &str) -> Option<()> {
        let (name, rest) = line.strip_prefix('<')?.split_once('>')?;
        match (name, rest.strip_suffix(&format!("</{name}>"))?.trim()) {
            ("promise", "DONE") => self.is_done = true,
            ("promise", "BLOCKED") => self.is_blocked = true,
            ("pid_number", pid) => self.pids.push(pid.parse().ok()?),
            ("slurm_job_number", id) => self.slurm_jobs.push(match id.split_once('_') {
                Some((id, index)) => (id.parse().ok()?, Some(index.parse().ok()?)),
                None => (id.parse().ok()?, None),
            }),
            ("wait_seconds", seconds) => {
                let seconds = seconds.parse::<f64>().ok().filter(|it| it.is_finite())?;
                self.wait =
                    Some(Duration::try_from_secs_f64(seconds.min(LONGEST_WAIT_SECONDS)).ok()?);
            }
            _ => return None,
        }
        Some(())
    }
}

/// Each line of Markdown, and whether it belongs to a fenced block.
pub fn lines(text: &str) -> impl Iterator<Item = (&str, bool)> {
    let mut open: Option<&str> = None;
    text.lines().map(move |line| {
        let trimmed = line.trim();
        let rest = trimmed.trim_start_matches(if trimmed.starts_with('~') { '~' } else { '`' });
        let fence = Some(&trimmed[..trimmed.len() - rest.len()])
            .filter(|it| it.len() >= 3 && !rest.contains('`'));
        let is_code = open.or(fence).is_some();
        open = match (open, fence) {
            (Some(open), Some(fence)) if rest.is_empty() && fence.starts_with(open) => None,
            (open, fence) => open.or(fence),
        };
        (line, is_code)
    })
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;
    use proptest::test_runner::RngSeed;

    use super::*;

    #[test]
    fn tags_count_only_alone_and_outside_fences() {
        for answer in [
            "I will say <promise>DONE</promise> later",
            "`<promise>DONE</promise>`",
            "````\n```\n<promise>DONE</promise>\n````",
            "~~~sh\n<promise>DONE</promise>",
        ] {
            assert_eq!(Tags::of(answer), Tags { text: answer.into(), ..Tags::default() });
        }
        let tags = Tags::of(
            "```\nx\n```\r\n <promise>DONE</promise>\r\n<slurm_job_number>123_7</slurm_job_number>\n\
            <pid_number> 9 </pid_number>\n<wait_seconds>1.5</wait_seconds>",
        );
        assert!(tags.is_done && tags.pids == [9] && tags.slurm_jobs == [(123, Some(7))]);
        assert_eq!(tags.wait, Some(Duration::from_millis(1500)));
    }

    proptest! {
        #![proptest_config(ProptestConfig { rng_seed: RngSeed::Fixed(1), ..ProptestConfig::default() })]

        #[test]
        fn no_tag_is_left_in_the_text(answer in "(é|`|~~~|\n|\n<wait_seconds>(-1|1e99|NaN|2)</wait_seconds>\n){0,9}") {
            prop_assert_eq!(Tags::of(&Tags::of(&answer).text).wait, None);
        }
    }
}
