//! Changing a file that others own and jobs may be reading, while its mode, owner and links stay.

use std::fs::{File, Permissions};
use std::io::{Error, ErrorKind, Result};
use std::os::unix::fs::{FileExt, MetadataExt, PermissionsExt, fchown};
use std::path::Path;

/// Gives `None` if there is no file.
pub fn read(path: &Path) -> Result<Option<Vec<u8>>> {
    match path.metadata() {
        Err(error) if error.kind() == ErrorKind::NotFound => Ok(None),
        Ok(facts) if !facts.is_file() => Err(Error::other("it is not a plain file")),
        _ => std::fs::read(path).map(Some),
    }
}

/// Writes only from the first byte that differs, so a full disk or a job that starts meanwhile finds the rest intact.
fn rewrite(file: &File, old: &[u8], new: &[u8]) -> Result<()> {
    let same = old.iter().zip(new).take_while(|(old, new)| old == new).count();
    let write =
        |text: &[u8]| file.write_all_at(&text[same..], same as u64).and_then(|()| file.set_len(text.len() as u64));
    write(new).inspect_err(|_| _ = write(old)).and_then(|()| file.sync_all())
}

/// `old` is what `read` gave, and `None` for `new` removes the file.
pub fn change(path: &Path, old: Option<&[u8]>, new: Option<&[u8]>) -> Result<()> {
    let Some(old) = old else {
        path.parent().into_iter().try_for_each(std::fs::create_dir_all)?;
        let file = File::create(path)?;
        // Every user's jobs must read it, whatever the umask.
        file.set_permissions(Permissions::from_mode(0o644))?;
        return rewrite(&file, &[], new.unwrap_or_default());
    };
    let (path, facts) = (path.canonicalize()?, path.metadata()?);
    match new {
        // The kernel would let root write all the same.
        _ if facts.permissions().readonly() => Err(Error::other("it is read-only; make it writable first")),
        None => std::fs::remove_file(path),
        Some(new) if facts.nlink() == 1 => rewrite(&File::options().write(true).open(path)?, old, new),
        // conda gives one file to all of its environments by hard links, and the others are not to change.
        Some(new) => {
            let copy = path.with_extension("ferrule-new");
            let file = File::create_new(&copy)?;
            let written = fchown(&file, Some(facts.uid()), Some(facts.gid()))
                .and_then(|()| file.set_permissions(facts.permissions()))
                .and_then(|()| rewrite(&file, &[], new));
            written.and_then(|()| std::fs::rename(&copy, path)).inspect_err(|_| _ = std::fs::remove_file(&copy))
        }
    }
}
