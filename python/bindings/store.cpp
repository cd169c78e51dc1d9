#include "store.h"

#include <stdexcept>

namespace halfstep::python {
namespace {

/// A Python object whose reference is dropped under the GIL.
std::shared_ptr<nb::object> kept(nb::object object) {
  return {new nb::object(std::move(object)), [](const nb::object* held) {
            const nb::gil_scoped_acquire gil;
            delete held;
          }};
}

/// Runs `call` under the GIL. The store's `explain` words an exception.
template <class Call>
auto in_python(const nb::object& store, const Call& call) {
  const nb::gil_scoped_acquire gil;
  try {
    return call();
  } catch (const nb::python_error& error) {
    throw std::runtime_error(nb::cast<std::string>(store.attr("explain")(error.value())));
  }
}

class PythonUpload final : public Upload {
 public:
  PythonUpload(std::shared_ptr<nb::object> store, nb::object file)
      : store_(std::move(store)), file_(kept(std::move(file))) {}
  ~PythonUpload() override {
    try {
      if (!finished_) in_python(*store_, [this] { store_->attr("discard")(*file_); });
    } catch (const std::exception&) {  // NOLINT(bugprone-empty-catch): the save has failed already.
    }
  }
  PythonUpload(const PythonUpload&) = delete;
  PythonUpload& operator=(const PythonUpload&) = delete;

  void write(std::string_view bytes) override {
    in_python(*store_, [&] { file_->attr("write")(nb::bytes(bytes.data(), bytes.size())); });
  }
  void finish() override {
    in_python(*store_, [this] { file_->attr("close")(); });
    finished_ = true;
  }

 private:
  std::shared_ptr<nb::object> store_;
  std::shared_ptr<nb::object> file_;
  bool finished_ = false;
};

class PythonStore final : public Store {
 public:
  explicit PythonStore(nb::handle store) : store_(kept(nb::borrow(store))) {}

  std::optional<std::uint64_t> size(const std::string& file) override {
    return in_python(*store_, [&] {
      return nb::cast<std::optional<std::uint64_t>>(store_->attr("size")(file));
    });
  }
  std::vector<StoreEntry> list(const std::string& folder) override {
    return in_python(*store_, [&] {
      std::vector<StoreEntry> entries;
      for (const nb::handle entry : store_->attr("entries")(folder)) {
        entries.push_back({nb::cast<std::string>(entry[0]), nb::cast<std::uint64_t>(entry[1])});
      }
      return entries;
    });
  }
  std::vector<std::string> read(const std::string& file,
                                std::span<const ByteRange> ranges) override {
    return in_python(*store_, [&] {
      nb::list starts;
      nb::list ends;
      for (const auto& [offset, bytes] : ranges) {
        starts.append(offset);
        ends.append(offset + bytes);
      }
      std::vector<std::string> texts;
      for (const nb::handle text : store_->attr("read")(file, starts, ends)) {
        texts.push_back(as_text(nb::cast<nb::bytes>(text)));
      }
      return texts;
    });
  }
  std::unique_ptr<Upload> create(const std::string& file, std::uint64_t /*bytes*/) override {
    return in_python(*store_, [&] {
      return std::make_unique<PythonUpload>(store_, store_->attr("create")(file));
    });
  }
  void rename(const std::string& from, const std::string& to) override {
    in_python(*store_, [&] { store_->attr("rename")(from, to); });
  }
  void remove(const std::string& file) override {
    in_python(*store_, [&] { store_->attr("remove")(file); });
  }

 private:
  std::shared_ptr<nb::object> store_;
};

}  // namespace

std::shared_ptr<Store> as_store(nb::handle store) {
  return store.is_none() ? nullptr : std::make_shared<PythonStore>(store);
}

}  // namespace halfstep::python
