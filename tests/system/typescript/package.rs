//! The npm tarball, packed from a fresh copy of the sources and installed outside the checkout.

use std::{fs, os::unix::fs::symlink, path::PathBuf, process::Command};

use scrollgate_harness::{INGEST_TOKEN, Node, Process, repository};
use serde_json::json;
use tempfile::TempDir;

use super::source_directory;

/// A project that depends on the tarball.
pub struct Project(TempDir);

impl Project {
    pub fn install() -> Self {
        let sources = TempDir::new().unwrap();
        let entries = fs::read_dir(source_directory()).unwrap().map(|entry| entry.unwrap().path());
        let committed =
            entries.filter(|path| !path.ends_with("node_modules") && !path.ends_with("dist"));
        Process::run(Command::new("cp").arg("-r").args(committed).arg(sources.path())).success();
        let mut pack = Command::new("npm");
        let tarball = Process::run(pack.args(["pack", "--prefer-offline"]).current_dir(&sources));
        let tarball = sources.path().join(tarball.success().trim());

        let project = Self(TempDir::new().unwrap());
        project.write("package.json", r#"{"type":"module"}"#);
        project.run("npm", &["install", "--offline", "--no-audit", tarball.to_str().unwrap()]);
        project
    }

    pub fn path(&self, file: &str) -> PathBuf {
        self.0.path().join(file)
    }

    fn write(&self, file: &str, text: &str) {
        fs::write(self.path(file), text).unwrap();
    }

    /// Runs a program in the project, with the repository's tools on the path.
    #[track_caller]
    fn run(&self, program: &str, arguments: &[&str]) -> String {
        let tool = repository().join("node_modules/.bin").join(program);
        let mut command = Command::new(if tool.exists() { tool } else { program.into() });
        Process::run(command.args(arguments).current_dir(&self.0)).success()
    }

    /// Bundles and minifies the package for a browser, as the module `bundle.js`.
    pub fn bundle(&self) {
        self.write("entry.js", r#"export * from "scrollgate";"#);
        let flags = ["entry.js", "--bundle", "--minify", "--format=esm", "--outfile=bundle.js"];
        self.run("esbuild", &flags);
    }
}

/// Returns the README's examples in TypeScript. The last one is the PostgreSQL store.
fn examples(project: &Project) -> Vec<String> {
    let readme = fs::read_to_string(project.path("node_modules/scrollgate/README.md")).unwrap();
    let blocks = readme.split("```ts\n").skip(1);
    blocks.map(|block| block.split_once("```").unwrap().0.to_owned()).collect()
}

#[test]
#[ignore = "needs Node packages; use tests/run"]
fn the_tarball_works_with_import_require_and_the_type_checker() {
    let project = Project::install();
    let node = Node::embedded();
    node.put_collection("customers", json!({}));

    // The README's producer and its first example, as they are written.
    let examples = examples(&project);
    let run_example = |source: &str| {
        let constants =
            format!("const key = {:?}, ingestToken = {INGEST_TOKEN:?};", node.new_key("acme"));
        let source = source.replace("https://feeds.example.com", &node.public_url());
        project.write(
            "example.js",
            &(constants + &source.replace("http://127.0.0.1:8081", &node.private_url())),
        );
        project.run("node", &["example.js"])
    };
    run_example(examples.iter().find(|example| example.contains("new Producer")).unwrap());
    let printed = run_example(&format!("{}console.log(replica.objects);", examples[0]));
    assert_eq!(printed, "Map(1) { 'cus_123' => { id: 'cus_123' } }\n");

    // Where `require` can load an ES module, both ways must give the same classes.
    project.write(
        "require.cjs",
        r#"const { Client } = require("scrollgate");
           new Client(...process.argv.slice(2)).replica("customers").sync().then(async ({ count }) =>
             console.log(count, Client === (await import("scrollgate")).Client));"#,
    );
    let (url, key) = (node.public_url(), node.new_key("acme"));
    assert_eq!(project.run("node", &["require.cjs", &url, &key]), "1 true\n");
    let as_older_node = ["--no-experimental-require-module", "require.cjs", &url, &key];
    assert_eq!(project.run("node", &as_older_node), "1 false\n");

    check_types(&project, &examples);
}

/// Checks the README's examples as a Node project, and the declarations alone as a web project.
fn check_types(project: &Project, examples: &[String]) {
    let usage = r#"import { Client } from "scrollgate";
        // @ts-expect-error: this line compiles only if the types are missing.
        new Client("", "").replica("customers").objects.set("a", {});"#;
    project.write("usage.mts", usage);
    project.write("usage.cts", usage);
    let check = |flags: &str| {
        let common = ["--noEmit", "--strict", "--target", "es2022"];
        project.run("tsc", &common.into_iter().chain(flags.split(' ')).collect::<Vec<_>>());
    };
    check("--module esnext --moduleResolution bundler usage.mts");

    symlink(repository().join("node_modules/@types"), project.path("node_modules/@types")).unwrap();
    project.write(
        "globals.d.ts",
        "declare let key: string, ingestToken: string, secret: string, previousSecret: string;
         declare let saved: string | undefined, signal: AbortSignal;",
    );
    let (store, others) = examples.split_last().unwrap();
    project.write("postgres-store.ts", store);
    let mut files = String::from("globals.d.ts usage.mts usage.cts");
    for (index, example) in others.iter().enumerate() {
        let file = format!("example-{index}.ts");
        project.write(&file, example);
        files.extend([" ", &file]);
    }
    check(&format!("--module node16 --lib es2022 --types node {files}"));
}
