//! A file that replaces an earlier one only when it is whole.

use std::{
    fs::{self, File},
    io::{self, BufWriter, Write},
    os::unix::fs::PermissionsExt,
    path::{Path, PathBuf},
};

use anyhow::{Context, ensure};
use tempfile::TempPath;

pub struct Draft {
    pub writer: BufWriter<File>,
    /// `None` for a pipe or device, which is written as it is.
    temporary: Option<TempPath>,
    path: PathBuf,
}

fn cannot_write(path: &Path) -> String {
    format!("cannot write {}", path.display())
}

fn is_special(path: &Path) -> bool {
    fs::metadata(path).is_ok_and(|found| !found.is_file() && !found.is_dir())
}

/// So that a bad path is known before the run, and not after it.
pub fn check(path: &Path) -> anyhow::Result<()> {
    if is_special(path) { Ok(()) } else { Draft::create(path).map(drop) }
}

pub fn write(
    path: &Path,
    fill: impl FnOnce(&mut dyn Write) -> anyhow::Result<()>,
) -> anyhow::Result<()> {
    let mut draft = Draft::create(path)?;
    fill(&mut draft.writer).with_context(|| cannot_write(path))?;
    draft.finish()
}

impl Draft {
    pub fn create(path: &Path) -> anyhow::Result<Draft> {
        ensure!(!path.is_dir(), "{}: it is a folder", cannot_write(path));
        let open = || -> io::Result<Draft> {
            if is_special(path) {
                let file = File::options().write(true).open(path)?;
                return Ok(Draft {
                    writer: BufWriter::new(file),
                    temporary: None,
                    path: path.into(),
                });
            }
            // A link stays a link.
            let path = fs::canonicalize(path).or_else(|_| std::path::absolute(path))?;
            let mode = fs::metadata(&path)
                .map_or(fs::Permissions::from_mode(0o666), |old| old.permissions());
            let folder = path.parent().unwrap_or(&path);
            let (file, temporary) =
                tempfile::Builder::new().permissions(mode).tempfile_in(folder)?.into_parts();
            Ok(Draft { writer: BufWriter::new(file), temporary: Some(temporary), path })
        };
        open().with_context(|| cannot_write(path))
    }

    pub fn finish(self) -> anyhow::Result<()> {
        let Draft { mut writer, temporary, path } = self;
        let finished = writer.flush().and_then(|()| match temporary {
            Some(temporary) => {
                writer.get_ref().sync_all().and_then(|()| Ok(temporary.persist(&path)?))
            }
            None => Ok(()),
        });
        finished.with_context(|| cannot_write(&path))
    }
}

#[cfg(test)]
mod tests {
    #[test]
    fn a_failed_write_leaves_the_earlier_file_and_nothing_else() {
        let folder = tempfile::tempdir().unwrap();
        let path = folder.path().join("result.json");
        super::write(&path, |out| Ok(out.write_all(b"first")?)).unwrap();
        let failed = super::write(&path, |out| {
            out.write_all(&[b'x'; 99_999]).map(|()| anyhow::bail!("full"))?
        });
        assert!(format!("{:#}", failed.unwrap_err()).ends_with("result.json: full"));
        assert_eq!(std::fs::read(&path).unwrap(), b"first");
        assert_eq!(folder.path().read_dir().unwrap().count(), 1);
    }
}
