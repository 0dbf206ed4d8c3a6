//! Changing files so that the change can be taken back.

use std::io;
use std::sync::{MutexGuard, PoisonError};

use super::{Place, Workspace};

/// Older turns are forgotten once their files take more than this.
const KEPT_BYTES: usize = 256 << 20;

/// What one turn does to one file.
pub(crate) struct Change {
    pub turn: u64,
    pub place: Place,
    /// Nothing, if there was no file.
    pub before: Option<Vec<u8>>,
    pub after: Vec<u8>,
}

/// What [`Workspace::undo`] did.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Undone {
    /// The files that are as they were before the turn.
    pub restored: Vec<String>,
    /// The files that were left as they are, each with the reason.
    pub kept: Vec<(String, String)>,
}

impl Workspace {
    /// Takes back what `write_file` and `edit_file` did in the last turn that used them, except in
    /// files that have changed since. Calling it again goes further back.
    pub fn undo(&self) -> Undone {
        let (mut changes, mut undone) = (self.changes(), Undone::default());
        let turn = changes.last().map(|change| change.turn);
        while let Some(Change { place, before, after, .. }) =
            changes.pop_if(|change| Some(change.turn) == turn)
        {
            let outcome = self.expect(&place, Some(&after)).and_then(|()| match &before {
                Some(before) => self.write(&place, before),
                None => self.remove(&place),
            });
            match outcome {
                Ok(()) => undone.restored.push(place.label),
                Err(error) => undone.kept.push((place.label, error.to_string())),
            }
        }
        undone
    }

    /// Makes a change, unless the file is no longer what the change was worked out from.
    pub(crate) fn apply(&self, change: Change) -> io::Result<()> {
        self.expect(&change.place, change.before.as_deref())?;
        self.write(&change.place, &change.after)?;
        self.mark_seen(&change.place);
        let mut changes = self.changes();
        let earlier = changes.iter_mut().rfind(|earlier| earlier.place.path == change.place.path);
        match earlier.filter(|earlier| {
            earlier.turn == change.turn && change.before.as_ref() == Some(&earlier.after)
        }) {
            Some(earlier) => earlier.after = change.after,
            None => changes.push(change),
        }
        let size =
            |change: &Change| change.after.len() + change.before.as_ref().map_or(0, Vec::len);
        while changes.iter().map(size).sum::<usize>() > KEPT_BYTES {
            let oldest = changes[0].turn;
            changes.retain(|change| change.turn != oldest);
        }
        Ok(())
    }

    fn expect(&self, place: &Place, content: Option<&[u8]>) -> io::Result<()> {
        if self.read_if_present(place)?.as_deref() == content {
            Ok(())
        } else {
            Err(io::Error::other("it has changed in the meantime"))
        }
    }

    fn changes(&self) -> MutexGuard<'_, Vec<Change>> {
        self.changes.lock().unwrap_or_else(PoisonError::into_inner)
    }
}
