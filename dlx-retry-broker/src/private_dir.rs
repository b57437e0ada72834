//! Directories that other users of the machine cannot touch, since they hold commands to run.
//!
//! On Windows the temporary directory is the user's own already.

use std::path::Path;
use std::{fs, io};

/// Fails if the directory exists.
pub(super) fn create(dir: &Path) -> io::Result<()> {
    let builder = &mut fs::DirBuilder::new();
    #[cfg(unix)]
    std::os::unix::fs::DirBuilderExt::mode(builder, 0o700);
    builder.create(dir)
}

#[cfg(unix)]
pub(super) fn is_ours(dir: &Path) -> bool {
    use std::os::unix::fs::MetadataExt;

    fs::symlink_metadata(dir).is_ok_and(|found| found.uid() == rustix::process::geteuid().as_raw())
}

#[cfg(not(unix))]
pub(super) fn is_ours(_: &Path) -> bool {
    true
}
