//! The files that a configuration was read from, and whether any has changed since.

use std::{
    os::unix::fs::MetadataExt,
    path::{Path, PathBuf},
    sync::Arc,
};

use parking_lot::Mutex;

/// Larger files are told apart by their metadata alone.
const LARGEST_COMPARED: u64 = 1 << 20;

#[derive(Clone, Debug, Default)]
pub struct Watched(Arc<Mutex<Vec<(PathBuf, Look)>>>);

/// Contents are compared, since editors and Kubernetes replace files in many ways.
#[derive(Clone, Debug, PartialEq)]
pub enum Look {
    Missing,
    Contents(Vec<u8>),
    /// The inode, size and time of change of each file.
    Stamps(Vec<(u64, u64, i64, i64)>),
}

fn look_at(path: &Path) -> Look {
    let stamp = |file: std::fs::Metadata| (file.ino(), file.len(), file.ctime(), file.ctime_nsec());
    match (std::fs::read_dir(path), std::fs::metadata(path)) {
        (Ok(entries), _) => {
            let mut stamps: Vec<_> = entries
                .flatten()
                .filter_map(|entry| entry.path().metadata().ok())
                .map(stamp)
                .collect();
            stamps.sort_unstable();
            Look::Stamps(stamps)
        }
        (_, Ok(file)) if file.len() > LARGEST_COMPARED => Look::Stamps(vec![stamp(file)]),
        // Reading a pipe would use it up.
        (_, Ok(file)) if file.is_file() => {
            std::fs::read(path).map_or(Look::Missing, Look::Contents)
        }
        _ => Look::Missing,
    }
}

impl Watched {
    /// Call it before reading the file, so that no change is missed.
    pub fn add(&self, path: PathBuf) -> PathBuf {
        self.0.lock().push((path.clone(), look_at(&path)));
        path
    }

    /// How the files look now, if that is not how they were read.
    pub fn changes(&self) -> Option<Vec<Look>> {
        let files = self.0.lock();
        let looks: Vec<_> = files.iter().map(|(path, _)| look_at(path)).collect();
        looks.iter().ne(files.iter().map(|(_, look)| look)).then_some(looks)
    }
}
