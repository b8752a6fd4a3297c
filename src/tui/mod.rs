use crate::engine::*;
use crate::model::*;
use anyhow::Result;
use std::path::PathBuf;
#[derive(clap::Args)]
pub struct ScreenOptions {}
pub struct Screen;
impl Screen {
    pub fn open(_: &ScreenOptions) -> Result<Self> {
        Ok(Screen)
    }
}
pub fn pick(_: &mut Screen) -> Result<Option<Pid>> {
    Ok(None)
}
pub fn watch(_: Screen, _: Target, _: Settings) -> Result<Vec<PathBuf>> {
    Ok(vec![])
}
pub fn view(_: Screen, _: (PathBuf, Recording), _: Option<(PathBuf, Recording)>) -> Result<Vec<PathBuf>> {
    Ok(vec![])
}
