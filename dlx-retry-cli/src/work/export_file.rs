//! Export files: one message a line.

use std::collections::BTreeSet;
use std::fs::{File, OpenOptions};
use std::io::{self, BufRead, BufReader, Read, Seek, SeekFrom, Write};
use std::path::{Path, PathBuf};

use dlx_retry::parking_lot::{Id, Parked};

use crate::exit::{Code, Outcome};

/// Some of a file's lines, by id and offset. Several can have one id.
#[derive(Default)]
pub(crate) struct Lines(BTreeSet<(Id, u64)>);

impl Lines {
    pub(crate) fn len(&self) -> u64 {
        self.0.len() as u64
    }

    pub(crate) fn ids(&self) -> impl Iterator<Item = Id> {
        self.0.iter().map(|(id, _)| *id)
    }

    pub(crate) fn insert(&mut self, line: (Id, u64)) {
        self.0.insert(line);
    }

    /// Removes the first line with this id.
    pub(crate) fn take(&mut self, id: Id) -> Option<(Id, u64)> {
        let line = *self.0.range((id, 0)..=(id, u64::MAX)).next()?;
        self.0.take(&line)
    }

    pub(crate) fn in_file_order(self) -> Vec<(Id, u64)> {
        let mut lines = Vec::from_iter(self.0);
        lines.sort_unstable_by_key(|(_, offset)| *offset);
        lines
    }
}

/// Read once to check every line, and again line by line, so that no body is kept in memory.
pub(crate) struct Export {
    path: PathBuf,
    file: BufReader<File>,
}

impl Export {
    pub(crate) fn open(path: &Path) -> Outcome<Self> {
        let unreadable = |cause: &dyn std::fmt::Display| {
            Code::Usage.because(format!("cannot read {}: {cause}", path.display()))
        };
        if !path
            .metadata()
            .map_err(|error| unreadable(&error))?
            .is_file()
        {
            return Err(unreadable(
                &"it is read twice, so it must be a regular file",
            ));
        }
        Ok(Self {
            path: path.into(),
            file: BufReader::new(File::open(path).map_err(|error| unreadable(&error))?),
        })
    }

    /// Shows `visit` every message and where it is, or names the first bad line.
    pub(crate) fn index(
        &mut self,
        mut visit: impl FnMut(&Parked, (Id, u64)) -> Result<(), dlx_retry::Error>,
    ) -> Outcome {
        let mut offset = 0;
        let mut check_all = || {
            while !self.file.fill_buf()?.is_empty() {
                offset = self.file.stream_position()?;
                if let Some(message) = Parked::read_line(&mut self.file)? {
                    visit(&message, (message.id, offset)).map_err(io::Error::other)?;
                }
            }
            io::Result::Ok(())
        };
        check_all().map_err(|error| {
            let number = self.line_at(offset).map_or("?".into(), |it| it.to_string());
            let path = self.path.display();
            Code::Usage.because(format!("{path}, line {number}: {error}. Nothing was sent"))
        })
    }

    /// A pretty-printed message takes several lines, so they are counted only when one is named.
    fn line_at(&mut self, offset: u64) -> io::Result<u64> {
        self.file.rewind()?;
        let (mut before, mut number) = ((&mut self.file).take(offset), 1);
        while before.skip_until(b'\n')? > 0 {
            number += 1;
        }
        Ok(number)
    }

    pub(crate) fn read(&mut self, (id, offset): (Id, u64)) -> io::Result<Parked> {
        self.file.seek(SeekFrom::Start(offset))?;
        match Parked::read_line(&mut self.file) {
            Ok(Some(message)) if message.id == id => Ok(message),
            Err(error) if error.kind() == io::ErrorKind::OutOfMemory => Err(error),
            _ => Err(io::Error::other(format!(
                "{} has changed since it was checked",
                self.path.display()
            ))),
        }
    }
}

/// Where a purge saves what it deletes.
pub(crate) struct Archive(File);

impl Archive {
    /// An existing file may be the only copy of an earlier purge.
    pub(crate) fn check_is_new(path: &Path) -> Outcome {
        if path.symlink_metadata().is_ok() {
            let message = format!("{} exists; save to a new file", path.display());
            return Err(Code::Usage.because(message));
        }
        Ok(())
    }

    pub(crate) fn create(path: &Path) -> Outcome<Self> {
        create_durably(path).map(Self).map_err(|error| {
            Code::Failed.because(format!("cannot create {}: {error}", path.display()))
        })
    }

    /// Returns once they are on the disk.
    pub(crate) fn append(&mut self, messages: &[Parked]) -> io::Result<()> {
        let lines = messages.iter().map(|message| message.to_json() + "\n");
        let whole = self.0.stream_position()?;
        let written = self.0.write_all(lines.collect::<String>().as_bytes());
        if written.is_err() {
            // Half a line would make `replay --from` refuse the file.
            let _ = self.0.set_len(whole);
        }
        written.and_then(|()| self.0.sync_data())
    }
}

fn create_durably(path: &Path) -> io::Result<File> {
    let mut options = OpenOptions::new();
    options.write(true).create_new(true);
    #[cfg(unix)]
    std::os::unix::fs::OpenOptionsExt::mode(&mut options, 0o600);
    let file = options.open(path)?;
    #[cfg(unix)]
    if let Some(directory) = std::path::absolute(path)?.parent() {
        File::open(directory)?.sync_all()?;
    }
    Ok(file)
}
