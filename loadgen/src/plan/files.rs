//! Reads the files that a plan is made from. Input data stays raw, since only the model can say what
//! its bytes mean.

use std::path::Path;

use anyhow::{Context, ensure};
use base64::{Engine, prelude::BASE64_STANDARD};
use serde::{Deserialize, Deserializer, Serialize, Serializer};

use super::Data;

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct DataFile {
    /// For messages only.
    pub shown_as: String,
    /// The tensor that it holds, if it holds just one.
    pub tensor: String,
    pub is_in_folder: bool,
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    #[serde(serialize_with = "to_base64", deserialize_with = "from_base64")]
    pub bytes: Vec<u8>,
}

fn to_base64<S: Serializer>(bytes: &[u8], serializer: S) -> Result<S::Ok, S::Error> {
    serializer.serialize_str(&BASE64_STANDARD.encode(bytes))
}

fn from_base64<'de, D: Deserializer<'de>>(deserializer: D) -> Result<Vec<u8>, D::Error> {
    BASE64_STANDARD.decode(String::deserialize(deserializer)?).map_err(serde::de::Error::custom)
}

/// Each source is `random`, `zero`, a file, `INPUT=FILE.npy` or a folder.
pub fn read_into(data: &mut Data, sources: &[String], folder: &Path) -> anyhow::Result<()> {
    for source in sources {
        let path = folder.join(source);
        match (source.as_str(), source.split_once('=')) {
            ("random", _) => {}
            ("zero", _) => data.zeros = true,
            _ if path.is_dir() => data.files.extend(read_folder(&path)?),
            (_, Some((tensor, file))) if !path.exists() => {
                data.files
                    .push(DataFile { tensor: tensor.into(), ..read(&folder.join(file), false)? });
            }
            _ => data.files.push(read(&path, false)?),
        }
    }
    Ok(())
}

fn read_folder(folder: &Path) -> anyhow::Result<Vec<DataFile>> {
    let entries =
        std::fs::read_dir(folder).with_context(|| format!("cannot read {}", folder.display()))?;
    let mut paths: Vec<_> =
        entries.flatten().map(|entry| entry.path()).filter(|path| path.is_file()).collect();
    ensure!(!paths.is_empty(), "{} holds no file", folder.display());
    paths.sort();
    paths.iter().map(|path| read(path, true)).collect()
}

fn read(path: &Path, is_in_folder: bool) -> anyhow::Result<DataFile> {
    let name = path.file_name().unwrap_or_default().to_string_lossy();
    Ok(DataFile {
        shown_as: path.display().to_string(),
        tensor: name.strip_suffix(".npy").unwrap_or(&name).into(),
        is_in_folder,
        bytes: std::fs::read(path).with_context(|| format!("cannot read {}", path.display()))?,
    })
}

/// The first line that is neither blank nor a comment.
pub fn read_token(path: &Path) -> anyhow::Result<String> {
    let text = tidegate_protos::text::read(path)
        .with_context(|| format!("cannot read {}", path.display()))?;
    let token = text.lines().map(str::trim).find(|line| !line.is_empty() && !line.starts_with('#'));
    token.map(String::from).with_context(|| format!("{} holds no token", path.display()))
}
