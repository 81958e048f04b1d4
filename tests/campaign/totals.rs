//! Saves the report of each run of the full campaign, and adds up the saved reports. The runs can
//! therefore be spread over several commands or machines.

use std::{
    env, fs,
    path::{Path, PathBuf},
};

use scrollgate_harness::repository;

use crate::report::Report;

/// A directory with one JSON file for each run that has passed.
pub struct SavedReports(PathBuf);

impl SavedReports {
    /// Opens the directory in `CAMPAIGN_RESULTS`, or else one in Cargo's target directory.
    pub fn open() -> Self {
        let directory = match env::var_os("CAMPAIGN_RESULTS") {
            Some(directory) => repository().join(directory),
            None => Path::new(env!("CARGO_TARGET_TMPDIR")).join("campaign-results"),
        };
        fs::create_dir_all(&directory).unwrap();
        Self(directory)
    }

    /// Calls `run`, which panics on a finding, and saves its report under `name`. A run that is repeated
    /// therefore counts once, and not at all if it failed the last time.
    pub fn replace(&self, name: &str, run: impl FnOnce(&mut Report)) {
        let file = self.0.join(format!("{name}.json"));
        if file.exists() {
            fs::remove_file(&file).unwrap();
        }
        let mut report = Report::default();
        run(&mut report);
        fs::write(file, serde_json::to_vec(&report).unwrap()).unwrap();
    }

    pub fn print_totals(&self) {
        let mut files = Vec::from_iter(fs::read_dir(&self.0).unwrap().map(|it| it.unwrap().path()));
        files.retain(|file| file.extension().is_some_and(|extension| extension == "json"));
        files.sort();
        let mut totals = Report::default();
        println!("Totals of these runs in {}:", self.0.display());
        for file in files {
            println!("  {}", file.file_stem().unwrap().display());
            totals.merge(serde_json::from_slice(&fs::read(&file).unwrap()).unwrap());
        }
        println!("{totals}");
    }
}
