import subprocess


def issue_certificates(folder):
    """A new CA, and a certificate from it."""
    folder.mkdir(exist_ok=True)
    request = "openssl req -x509 -newkey ec -pkeyopt ec_paramgen_curve:P-256 -nodes -days 1"
    for rest in (
        "-subj /CN=ca -keyout ca.key -out ca.crt -addext keyUsage=keyCertSign",
        "-subj /CN=kvrouterd -keyout tls.key -out tls.crt -CA ca.crt -CAkey ca.key"
        " -addext basicConstraints=CA:false -addext subjectAltName=DNS:kvrouterd,IP:127.0.0.1",
    ):
        subprocess.run(f"{request} {rest}".split(), cwd=folder, check=True, capture_output=True)
    return {"tls_ca": folder / "ca.crt", "tls_cert": folder / "tls.crt", "tls_key": folder / "tls.key"}
