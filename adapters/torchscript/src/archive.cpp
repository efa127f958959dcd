#include <cerrno>
#include <filesystem>
#include <fstream>
#include <ostream>
#include <system_error>
#include <utility>

#include "refuse.hpp"
#include "stepkeep/torchscript.hpp"

namespace stepkeep::torchscript {
namespace {

/// A file whose writes all seem to succeed. torch's archive writer answers a failed write by
/// throwing from its destructor, which ends the process, so the failure waits for `close`.
class ArchiveFile final : public std::streambuf {
 public:
  explicit ArchiveFile(std::filesystem::path path) : path_(std::move(path)) {
    note(file_.open(path_, std::ios::out | std::ios::binary) != nullptr);
  }

  void close() {
    note(file_.close() != nullptr);
    if (!failure_) return;
    throw Error(ErrorCode::io, "cannot write " + path_.string() + ": " + failure_.message(),
                failure_);
  }

 protected:
  std::streamsize xsputn(const char* bytes, std::streamsize count) override {
    if (!failure_) note(file_.sputn(bytes, count) == count);
    return count;
  }

 private:
  void note(bool succeeded) {
    if (!succeeded && !failure_) failure_.assign(errno == 0 ? EIO : errno, std::generic_category());
  }

  std::filesystem::path path_;
  std::filebuf file_;
  std::error_code failure_;
};

}  // namespace

FileWriter archive_writer(const torch::jit::Module& module, std::string file_name,
                          torch::jit::ExtraFilesMap extra_files) {
  if (file_name.empty() || file_name.starts_with('.') || file_name.find('/') != std::string::npos) {
    libtorch::refuse(ErrorCode::invalid_use, "'", file_name,
                     "' cannot name an archive; give a plain file name, such as model.pt");
  }
  return [module, file_name = std::move(file_name),
          extra_files = std::move(extra_files)](const std::filesystem::path& folder) {
    if (exists(folder / file_name)) {
      libtorch::refuse(ErrorCode::already_exists, "another writer has made '", file_name,
                       "'; give each archive a file name of its own");
    }
    ArchiveFile file(folder / file_name);
    std::ostream stream(&file);
    module.save(stream, extra_files);
    file.close();
  };
}

}  // namespace stepkeep::torchscript
