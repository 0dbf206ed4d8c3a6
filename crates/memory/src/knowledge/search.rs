//! Finding the Knowledge that bears on a question.

use std::collections::HashSet;
use std::path::Path;

use rusqlite::{Connection, params};

use super::{ENTRY, by_id, read_entry};
use crate::database::{limit, rows, workspace_id};
use crate::{Knowledge, Memory, Result};

const MOST_WORDS: usize = 32;
/// Ranking takes time for every match, and a word in more entries than this says little.
const COMMON: usize = 1000;
const FILLER: &str = "a about an and are as at be but by can could did do does for from had has \
    have how i if in is it its me my no not of on or our please s should so t that the their them \
    then there these they this to us was we were what when where which who why will with would you \
    your";

impl Memory {
    /// The entries that share words with a text, the best first. The text has no special syntax.
    pub fn search_knowledge(
        &self,
        workspace: &Path,
        text: &str,
        most: usize,
    ) -> Result<Vec<Knowledge>> {
        self.read(|db| search(db, workspace_id(db, workspace)?, text, most))
    }

    /// What to tell a model with a question: the pinned entries, then the most relevant others.
    pub fn recall(&self, workspace: &Path, question: &str, most: usize) -> Result<Vec<Knowledge>> {
        self.read(|db| {
            let workspace = workspace_id(db, workspace)?;
            let sql = format!(
                "{ENTRY} WHERE k.workspace = ? AND pinned = 1 ORDER BY updated_at DESC LIMIT ?"
            );
            let mut entries = rows(db, &sql, params![workspace, limit(most)], read_entry)?;
            entries.extend(
                search(db, workspace, question, most)?.into_iter().filter(|entry| !entry.pinned),
            );
            entries.truncate(most);
            Ok(entries)
        })
    }
}

/// Entries with the rarer words come first, by BM25. Then come the newest with the common ones.
fn search(db: &Connection, workspace: i64, text: &str, most: usize) -> Result<Vec<Knowledge>> {
    let matches = |query: &str, order: &str, most: usize| {
        let sql = format!(
            "SELECT rowid & 0xffffffff FROM knowledge_index WHERE knowledge_index MATCH ?
            AND rowid BETWEEN ? AND ? ORDER BY {order} LIMIT ?"
        );
        let (first, last) = (workspace << 32, (workspace << 32) + 0xffff_ffff);
        rows(db, &sql, params![query, first, last, limit(most)], |row| row.get::<_, i64>(0))
    };
    let (mut rare, mut common) = (Vec::new(), Vec::new());
    for word in words(text) {
        match matches(&word, "rowid", COMMON + 1)?.len() {
            0 => {}
            1..=COMMON => rare.push(word),
            _ => common.push(word),
        }
    }
    let (any_rare, all_common) = (rare.join(" OR "), common.join(" AND "));
    let both = if rare.is_empty() || common.is_empty() {
        String::new()
    } else {
        format!("({any_rare}) AND {all_common}")
    };
    let by_rank = "bm25(knowledge_index, 2, 1)";
    let tiers = [
        (both, by_rank),
        (any_rare, by_rank),
        (all_common, "rowid DESC"),
        (common.join(" OR "), "rowid DESC"),
    ];
    let (mut found, mut seen) = (Vec::new(), HashSet::new());
    for (query, order) in tiers {
        if found.len() < most && !query.is_empty() {
            found.extend(matches(&query, order, most)?.into_iter().filter(|&id| seen.insert(id)));
        }
    }
    found.into_iter().take(most).map(|id| by_id(db, id)).collect()
}

/// The distinct words that carry meaning, each quoted so that none is an operator.
fn words(text: &str) -> Vec<String> {
    let mut seen: HashSet<_> = FILLER.split(' ').map(String::from).collect();
    let words = text.split(|char: char| !char.is_alphanumeric()).map(str::to_lowercase);
    let words = words.filter(|word| !word.is_empty() && seen.insert(word.clone()));
    words.take(MOST_WORDS).map(|word| format!("\"{word}\"")).collect()
}
