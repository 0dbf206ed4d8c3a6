//! What is shown of each result of a search.

use console::measure_text_width;
use emelex::hub::{Presence, SearchPage};
use emelex::model::{Candidate, Capability, Models};

use super::{excerpt, size};

const INDENT: &str = "  ";
const LABEL_COLUMNS: usize = 24;

/// A model's name and status, and under them its facts, in lines of up to `width` columns.
pub fn lines(models: &Models, found: &Candidate, width: usize) -> Vec<String> {
    let (id, description, fit) = (&found.model.id, &found.model.description, &found.fit);
    let status = match models.presence(id) {
        Presence::Installed => Some("✓ installed"),
        Presence::Downloading => Some("↓ downloading"),
        Presence::Paused => Some("‖ paused"),
        Presence::Absent => None,
    };
    // Names are ASCII, and differ at their ends, so a long one is broken and never cut.
    let name = id.model().to_string();
    let name =
        name.as_bytes().chunks(width.max(1)).map(|part| String::from_utf8_lossy(part).into());
    let mut lines = pack(name.chain(status.map(String::from)), "  ", width);

    let sizes = [
        excerpt(&description.weights, LABEL_COLUMNS),
        format!("{} weights", size(fit.weights_bytes)),
        format!("{} memory", size(fit.residency_bytes)),
    ];
    let context = match description.declared_context {
        declared if declared == fit.context_tokens => format!("context {declared}"),
        declared => format!("context {} of {declared}", fit.context_tokens),
    };
    let tasks = description.capabilities.iter().filter_map(|capability| match capability {
        Capability::TextGeneration => Some("text"),
        Capability::Chat => Some("chat"),
        Capability::Tools => Some("tools"),
        Capability::Reasoning => Some("reasoning"),
        _ => None,
    });
    let mut running = vec![context];
    running.extend(models.decode_speed(description).map(speed));
    running.push(tasks.collect::<Vec<_>>().join(", "));
    for facts in [sizes.to_vec(), running] {
        let rows = pack(facts, " · ", width.saturating_sub(INDENT.len()));
        lines.extend(rows.iter().map(|row| format!("{INDENT}{row}")));
    }
    lines
}

/// An estimate, with no more digits than it deserves.
pub fn speed(tokens_per_second: f64) -> String {
    match tokens_per_second {
        ..2.0 => format!("~{tokens_per_second:.1} tokens/s"),
        ..100.0 => format!("~{tokens_per_second:.0} tokens/s"),
        _ => format!("~{:.0}0 tokens/s", tokens_per_second / 10.0),
    }
}

/// What a page lacks, if anything.
pub fn summary(page: &SearchPage<Candidate>, is_verbose: bool) -> Option<String> {
    let skipped = match page.skipped.len() {
        0 => None,
        count if is_verbose => Some(format!("{count} skipped.")),
        count => Some(format!("{count} skipped; --verbose says why.")),
    };
    let nothing = page.results.is_empty().then(|| "No model that runs here matches.".to_owned());
    nothing.into_iter().chain(skipped).reduce(|first, second| format!("{first} {second}"))
}

/// Fills each line with as many whole items as fit.
fn pack(items: impl IntoIterator<Item = String>, separator: &str, width: usize) -> Vec<String> {
    let mut lines: Vec<String> = Vec::new();
    for item in items {
        let joined = lines.last().map(|line| format!("{line}{separator}{item}"));
        match (joined.filter(|joined| measure_text_width(joined) <= width), lines.last_mut()) {
            (Some(joined), Some(line)) => *line = joined,
            _ => lines.push(item),
        }
    }
    lines
}
