//! Headless Chromium, driven over WebDriver.

use std::process::Command;

use reqwest::Method;
use serde_json::{Value, json};

use crate::{Call, Process, client, eventually};

pub struct Browser {
    session: String,
    _driver: Process,
}

impl Browser {
    pub fn start() -> Self {
        let mut driver = Process::start(Command::new("chromedriver").arg("--port=0"));
        let port = driver.until("the driver's port", |driver| {
            Some(
                driver
                    .stdout()
                    .split_once("successfully on port ")?
                    .1
                    .split_once('.')?
                    .0
                    .to_owned(),
            )
        });
        let mut arguments = vec![
            "--headless",
            "--disable-gpu",
            "--disable-background-networking",
            "--disable-component-update",
            "--no-proxy-server",
            "--host-resolver-rules=MAP * ~NOTFOUND, EXCLUDE 127.0.0.1",
            "--window-size=1360,1000",
        ];
        // Chromium does not start as root without it.
        arguments.extend(nix::unistd::geteuid().is_root().then_some("--no-sandbox"));
        let wanted = json!({ "goog:chromeOptions": { "args": arguments } });
        let url = format!("http://127.0.0.1:{port}/session");
        let made = client().post(&url).json(&json!({ "capabilities": { "alwaysMatch": wanted } }));
        let id = made.expect(200).json()["value"]["sessionId"].take();
        Self { session: format!("{url}/{}", id.as_str().unwrap()), _driver: driver }
    }

    #[track_caller]
    fn post(&self, path: &str, body: Value) -> Value {
        let request = client().post(format!("{}{path}", self.session)).json(&body);
        request.expect(200).json()["value"].take()
    }

    pub fn open(&self, url: &str) {
        self.post("/url", json!({ "url": url }));
    }

    /// Waits for an element, and gives its path.
    #[track_caller]
    fn find(&self, xpath: &str) -> String {
        let query = json!({ "using": "xpath", "value": xpath });
        let found = eventually(xpath, || self.post("/elements", query.clone()).get(0).cloned());
        format!(
            "/element/{}",
            found.as_object().unwrap().values().next().unwrap().as_str().unwrap()
        )
    }

    #[track_caller]
    pub fn click(&self, xpath: &str) {
        self.post(&(self.find(xpath) + "/click"), json!({}));
    }

    #[track_caller]
    pub fn type_into(&self, xpath: &str, text: &str) {
        let field = self.find(xpath);
        self.post(&format!("{field}/clear"), json!({}));
        self.post(&format!("{field}/value"), json!({ "text": text }));
    }

    pub fn accept_dialog(&self) {
        self.post("/alert/accept", json!({}));
    }

    /// Runs a function's body in the page, and gives what it returns.
    #[track_caller]
    pub fn run(&self, script: &str, arguments: Value) -> Value {
        self.post("/execute/sync", json!({ "script": script, "args": arguments }))
    }

    /// Waits until an expression is truthy, and gives it.
    #[track_caller]
    pub fn until(&self, expression: &str) -> Value {
        let script = format!("return ({expression}) || null");
        eventually(expression, || Some(self.run(&script, json!([]))).filter(|it| !it.is_null()))
    }
}

impl Drop for Browser {
    fn drop(&mut self) {
        let _ = client().request(Method::DELETE, &self.session).try_reply();
    }
}
