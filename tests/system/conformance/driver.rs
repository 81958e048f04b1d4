//! Starts a library's driver, and sends it commands.

use std::{
    io::{BufRead, BufReader, Write},
    process::{Child, Command, Stdio},
    sync::mpsc::{Receiver, Sender, channel},
    thread,
};

use scrollgate_harness::{TEST_TIMEOUT, eventually, repository};
use serde_json::{Value, json};

use super::rust_driver;

#[derive(Debug, Clone, Copy)]
pub enum Library {
    Rust,
    Python,
    PythonAsyncio,
    TypeScript,
}

/// Dropping a driver kills its process.
pub struct Driver {
    commands: Sender<Value>,
    answers: Receiver<Value>,
    process: Option<Child>,
}

impl Driver {
    pub fn start(library: Library) -> Self {
        let (commands, command_receiver) = channel();
        let (answer_sender, answers) = channel();
        let run = |program, arguments: &[&str]| {
            let mut command = Command::new(program);
            command.args(arguments).current_dir(repository());
            command.env("PYTHONPATH", "clients/python/src:clients/python/examples");
            command
        };
        let command = match library {
            Library::Rust => None,
            Library::Python => Some(run("python3", &["clients/python/tests/driver.py"])),
            Library::PythonAsyncio => {
                Some(run("python3", &["clients/python/tests/driver.py", "--asyncio"]))
            }
            Library::TypeScript => Some(run("node", &["clients/typescript/test/driver.mjs"])),
        };
        let process = match command {
            Some(command) => Some(spawn(command, command_receiver, answer_sender)),
            None => {
                thread::spawn(move || rust_driver::run(command_receiver, &answer_sender));
                None
            }
        };
        Self { commands, answers, process }
    }

    /// Sends a command without waiting for its answer.
    pub fn send(&self, command: &str, mut members: Value) {
        members["command"] = command.into();
        self.commands.send(members).unwrap();
    }

    #[track_caller]
    fn answer(&self) -> Value {
        self.answers.recv_timeout(TEST_TIMEOUT).expect("the driver did not answer")
    }

    /// Waits for the answer to a command that must succeed, and returns its value.
    #[track_caller]
    pub fn value(&self) -> Value {
        let mut answer = self.answer();
        assert!(answer["error"].is_null(), "{answer}");
        answer["ok"].take()
    }

    /// Runs a command that must succeed, and returns its value.
    #[track_caller]
    pub fn call(&self, command: &str, members: Value) -> Value {
        self.send(command, members);
        self.value()
    }

    /// Does the same as [`Self::call`] for a command without members.
    #[track_caller]
    pub fn run(&self, command: &str) -> Value {
        self.call(command, json!({}))
    }

    /// Runs a command that must fail with this type of error, and returns the error.
    #[track_caller]
    pub fn call_failing(&self, command: &str, members: Value, error: &str) -> Value {
        self.send(command, members);
        let mut answer = self.answer();
        assert_eq!(answer["error"]["type"], error, "{answer}");
        assert!(!answer.to_string().contains("sgk_"), "the error has a key: {answer}");
        answer["error"].take()
    }

    /// Does the same as [`Self::call_failing`] for a command without members.
    #[track_caller]
    pub fn run_failing(&self, command: &str, error: &str) -> Value {
        self.call_failing(command, json!({}), error)
    }

    /// Ends the driver's input, and waits until its process has exited normally.
    #[track_caller]
    pub fn exit(&mut self) {
        self.commands = channel().0;
        let process = self.process.as_mut().unwrap();
        assert!(eventually("the driver to exit", || process.try_wait().unwrap()).success());
    }
}

impl Drop for Driver {
    fn drop(&mut self) {
        if let Some(process) = &mut self.process {
            _ = process.kill().and_then(|()| process.wait());
        }
    }
}

/// Starts the process, with threads that connect its input and output to the channels.
fn spawn(mut command: Command, commands: Receiver<Value>, answers: Sender<Value>) -> Child {
    command.stdin(Stdio::piped()).stdout(Stdio::piped()).stderr(Stdio::piped());
    let mut process = command.spawn().unwrap();
    let mut input = process.stdin.take().unwrap();
    let output = BufReader::new(process.stdout.take().unwrap());
    let log = BufReader::new(process.stderr.take().unwrap());
    thread::spawn(move || {
        commands.iter().try_for_each(|command| input.write_all(format!("{command}\n").as_bytes()))
    });
    thread::spawn(move || {
        let mut lines = output.lines().map_while(Result::ok);
        lines.try_for_each(|line| answers.send(serde_json::from_str(&line).unwrap()))
    });
    // The test harness captures `eprintln!`, and shows it only if the test fails.
    thread::spawn(move || log.lines().map_while(Result::ok).for_each(|line| eprintln!("{line}")));
    process
}
