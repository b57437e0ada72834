//! Keeps messages that are requeued with no copy, in case the broker drops them.

use std::collections::BTreeMap;
use std::io::{self, BufRead, BufReader, BufWriter, Seek, Write};
use std::path::{Path, PathBuf};

use tempfile::{NamedTempFile, SpooledTempFile};

use super::Parked;
use super::reader::PAGE_BYTES;
use crate::format::topology::Names;
use crate::model::{Error, ErrorKind};

/// Exported messages: in memory, and in a nameless temporary file once there are many.
pub(super) struct Backup {
    lines: BufWriter<SpooledTempFile>,
    /// The delivery count of each line.
    counts: Vec<u32>,
    fault: Option<io::Error>,
}

impl Backup {
    pub(super) fn new() -> Self {
        Self {
            lines: BufWriter::new(SpooledTempFile::new(PAGE_BYTES)),
            counts: Vec::new(),
            fault: None,
        }
    }

    pub(super) fn keep(&mut self, message: &Parked, delivery_count: u32) {
        if self.fault.is_none() {
            match writeln!(self.lines, "{}", message.to_json()) {
                Ok(()) => self.counts.push(delivery_count),
                Err(error) => self.fault = Some(error),
            }
        }
    }

    /// Fails once a message could not be kept, so that no more are taken.
    pub(super) fn fault(&self) -> Result<(), Error> {
        self.fault
            .as_ref()
            .map_or(Ok(()), |error| Err(failed(error)))
    }

    /// The messages that the broker dropped, given that `missing` didn't come back.
    pub(super) fn dropped(
        mut self,
        missing: u64,
    ) -> Result<impl Iterator<Item = Result<Parked, Error>>, Error> {
        let limit = limit_reached(&self.counts, missing);
        if limit.is_none() {
            self.counts.clear();
        } else {
            self.lines.rewind().map_err(|error| failed(&error))?;
        }
        let lines = BufReader::new(self.lines.into_parts().0).lines();
        let dropped = self.counts.into_iter().zip(lines);
        let dropped = dropped.filter(move |(count, _)| limit.is_some_and(|limit| *count >= limit));
        Ok(dropped.map(|(_, line)| Parked::from_json(&line.map_err(|error| failed(&error))?)))
    }
}

/// The delivery limit that best explains why `missing` of the messages with these counts have gone,
/// if any does. The number is rough, since messages may be parked or expire meanwhile.
pub(super) fn limit_reached(counts: &[u32], missing: u64) -> Option<u32> {
    let mut sizes = BTreeMap::<u32, u64>::new();
    for count in counts {
        *sizes.entry(*count).or_default() += 1;
    }
    let (mut best, mut least_error, mut dropped) = (None, missing, 0);
    for (count, size) in sizes.into_iter().rev() {
        dropped += size;
        if missing.abs_diff(dropped) <= least_error {
            (best, least_error) = (Some(count), missing.abs_diff(dropped));
        }
    }
    best
}

/// Writes messages that the broker has dropped to a file, and gives the error that says so.
pub(super) fn save(
    names: &Names,
    messages: impl Iterator<Item = Result<Parked, Error>>,
    obstacle: &Error,
) -> Error {
    let outcome = match write(names, messages) {
        Ok((count, path)) => format!(
            "it dropped {count}, now saved in '{}': `dlx replay --from` sends that file",
            path.display()
        ),
        Err(error) => format!("what it dropped could not be saved ({error})"),
    };
    refusal(names, &outcome, obstacle)
}

/// Fails while the file of an earlier rescue is there, because another look would drop more.
pub(super) fn refuse_after_rescue(names: &Names, obstacle: &Error) -> Result<(), Error> {
    let mut paths = folders().map(|folder| folder.join(file_name(names)));
    let Some(path) = paths.find(|path| path.exists()) else {
        return Ok(());
    };
    let outcome = format!(
        "nothing was read, since an earlier look had to save messages to '{}'; move that file once \
         the limit is gone",
        path.display()
    );
    Err(refusal(names, &outcome, obstacle))
}

fn refusal(names: &Names, outcome: &str, obstacle: &Error) -> Error {
    let (limit, remedy) = match names.is_foreign() {
        true => (
            "its delivery limit, which from RabbitMQ 4 is 20 by default,",
            "",
        ),
        false => (
            "a `delivery-limit` policy",
            " `dlx check` names the policy.",
        ),
    };
    let message = format!(
        "{limit} makes the broker drop messages of '{}' that are looked at, and {outcome}.{remedy} \
         Looking is harmless where messages can be copied, which failed: {}",
        names.parked,
        obstacle.message()
    );
    Error::new(ErrorKind::Refused, message)
}

fn write(
    names: &Names,
    messages: impl Iterator<Item = Result<Parked, Error>>,
) -> io::Result<(u64, PathBuf)> {
    let mut created = folders().map(|folder| NamedTempFile::with_prefix_in("rescued-", folder));
    let file = created.find_map(Result::ok);
    let mut file = file.ok_or_else(|| io::Error::other("no folder can be written to"))?;
    // Part of the messages is better than none.
    file.disable_cleanup(true);
    let mut count = 0;
    for message in messages {
        let line = message.map_err(io::Error::other)?.to_json() + "\n";
        file.write_all(line.as_bytes())?;
        count += 1;
    }
    file.as_file().sync_all()?;
    let path = file.path().with_file_name(file_name(names));
    Ok(match file.persist_noclobber(&path) {
        Ok(_) => (count, path),
        Err(taken) => (count, Path::to_owned(taken.file.path())),
    })
}

fn folders() -> impl Iterator<Item = PathBuf> {
    let current = std::env::current_dir();
    current.into_iter().chain([std::env::temp_dir()])
}

fn file_name(names: &Names) -> String {
    let is_plain = |character: char| character.is_alphanumeric() || "-_.".contains(character);
    let queue = names.parked.replace(|character| !is_plain(character), "_");
    format!("{queue}.rescued.jsonl")
}

fn failed(error: &io::Error) -> Error {
    Error::new(ErrorKind::Refused, error)
        .context("cannot keep a backup of the messages being read in the temporary folder")
}
