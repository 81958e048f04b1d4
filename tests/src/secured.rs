//! A broker with TLS, SASL and ACLs, and one user, `scrollgate`, who starts without any rights.

use std::{fs, path::PathBuf, process::Command};

use crate::{Broker, Process, broker::free_ports, repository};

pub const PASSWORD: &str = "s3cret;with #odd$ signs";

pub struct SecuredBroker {
    /// Its own listener is plain text, and allows all.
    pub broker: Broker,
    pub sasl_address: String,
    pub mutual_tls_address: String,
}

impl SecuredBroker {
    pub fn start() -> Self {
        let (broker, sasl) = (Broker::prepare(), free_ports());
        let [sasl_address, mutual_tls_address] =
            [sasl, sasl + 1].map(|it| format!("127.0.0.1:{it}"));
        let this = Self { broker, sasl_address, mutual_tls_address };

        // One certificate serves as the authority, the broker's and the client's.
        let mut openssl = Command::new("openssl");
        openssl.args("req -x509 -newkey rsa:2048 -nodes -keyout tls.key -out tls.crt".split(' '));
        openssl.args(["-subj", "/CN=scrollgate", "-addext", "subjectAltName=IP:127.0.0.1"]);
        Process::run(openssl.current_dir(this.file(""))).success();
        let both = ["tls.key", "tls.crt"].map(|name| fs::read(this.file(name)).unwrap());
        fs::write(this.file("keystore.pem"), both.concat()).unwrap();
        fs::write(this.file("password"), format!("{PASSWORD}\n")).unwrap();
        fs::write(this.file("extra.properties"), this.properties()).unwrap();

        this.broker.resume();
        let scram = format!("SCRAM-SHA-512=[password={PASSWORD}]");
        this.tool(
            "org.apache.kafka.tools.ConfigCommand",
            &["--alter", "--user=scrollgate", "--add-config", &scram],
        );
        this
    }

    fn properties(&self) -> String {
        let Self { broker, sasl_address, mutual_tls_address } = self;
        let (directory, controller) = (self.file(""), broker.port + 1);
        let (directory, plain) = (directory.display(), broker.address());
        let listeners =
            format!("PLAINTEXT://{plain},SASL_SSL://{sasl_address},SSL://{mutual_tls_address}");
        format!(
            "listeners={listeners},CONTROLLER://127.0.0.1:{controller}
            advertised.listeners={listeners}
            listener.security.protocol.map=PLAINTEXT:PLAINTEXT,CONTROLLER:PLAINTEXT,SASL_SSL:SASL_SSL,SSL:SSL
            ssl.keystore.type=PEM
            ssl.keystore.location={directory}/keystore.pem
            ssl.truststore.type=PEM
            ssl.truststore.location={directory}/tls.crt
            listener.name.ssl.ssl.client.auth=required
            ssl.principal.mapping.rules=RULE:^CN=(.*)$/$1/
            sasl.enabled.mechanisms=SCRAM-SHA-512,PLAIN
            listener.name.sasl_ssl.scram-sha-512.sasl.jaas.config=org.apache.kafka.common.security.scram.ScramLoginModule required;
            listener.name.sasl_ssl.plain.sasl.jaas.config=org.apache.kafka.common.security.plain.PlainLoginModule required user_scrollgate=\"{PASSWORD}\";
            authorizer.class.name=org.apache.kafka.metadata.authorizer.StandardAuthorizer
            super.users=User:ANONYMOUS"
        )
    }

    /// `tls.crt`, `tls.key` or `password`.
    pub fn file(&self, name: &str) -> PathBuf {
        self.broker.directory.path().join(name)
    }

    /// The arguments of each `acl` line in the docs.
    pub fn documented_acls() -> Vec<String> {
        let page = fs::read_to_string(repository().join("docs/kafka.md")).unwrap();
        page.lines().filter_map(|line| line.strip_prefix("acl ")).map(Into::into).collect()
    }

    pub fn grant(&self, acl: &str) {
        let arguments =
            ["--add", "--allow-principal=User:scrollgate"].into_iter().chain(acl.split(' '));
        self.tool("org.apache.kafka.tools.AclCommand", &arguments.collect::<Vec<_>>());
    }

    fn tool(&self, class: &str, arguments: &[&str]) {
        let mut script = Command::new(repository().join("deploy/kafka/cluster"));
        script.args(["tool", class, "--bootstrap-server", &self.broker.address()]);
        Process::run(script.args(arguments)).success();
    }
}
